"""Writes an option the way that this user gives it: as a keyword argument, or as a flag of the running command."""

from __future__ import annotations

import json
import shlex
from typing import Any

command: str | None = None  # that this process was started by: "run", or the prefix of an adapter's flags


def options(*, method: str | None = None, **given: Any) -> str:
    """Spell some options. In Python they may be those of a `method`.

    `skip=["a", "b"]` is `--skip a --skip b` under `savegame run`, and `check_health=False` is `--no-check-health`.
    """
    if command == "run":
        return " ".join(_flags(name.replace("_", "-"), value) for name, value in given.items())
    if command:
        return shlex.join(f"{command}{name}={_as_yaml(value)}" for name, value in given.items())
    text = ", ".join(f"{name}={_as_python(value)}" for name, value in given.items())
    return f"{method}({text})" if method else text


def _flags(name: str, value: Any) -> str:
    if isinstance(value, list):
        return " ".join(f"--{name} {shlex.quote(entry)}" for entry in value)
    return f"--no-{name}" if value is False else f"--{name} {value}"


def _as_python(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | str) else repr(value)


def _as_yaml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
