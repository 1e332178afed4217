"""Reads the remedy out of a message, as a user would."""

import ast
import re
import shlex

import pytest

import savegame


def options_in(message):
    """The keyword arguments that a message advises."""
    found = re.findall(r"\b(skip|allow_new)=(\[.*?\])(?=[,) ]|$)", str(message))
    options = {name: ast.literal_eval(text) for name, text in found}
    return options | ({"check_health": False} if "check_health=False" in str(message) else {})


def flags_in(message):
    """The flags that a message advises. It must not speak Python as well."""
    assert not options_in(message) and "resume(" not in message, message
    return shlex.split(" ".join(re.findall(r"--(?:skip|allow-new) (?:'[^']*'|\S+)|--no-check-health", message)))


def followed(start, error=savegame.StateMismatchError):
    """Call `start`, which must be refused, and again with the advice. Returns the advice and the second result."""
    with pytest.raises(error) as caught:
        start()
    options = options_in(caught.value)
    assert options, caught.value
    return options, start(**options)
