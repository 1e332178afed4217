"""What a function's code says about names. Where that is not certain, a name counts as used."""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Iterator

from savegame.state.objects import records
from savegame.state.objects.lineage import bases, member

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")
_FLAGGED_SINCE = {"LOAD_GLOBAL": (3, 11), "LOAD_ATTR": (3, 12)}  # the lowest bit of the argument is a flag


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield the code, and that of all functions and classes which it defines."""
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from codes_in(constant)


def words_in(code: types.CodeType) -> Iterator[str]:
    """Yield the globals and attributes that it mentions, and the strings that it may use as keys or names."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is str:
            yield constant
        elif type(constant) is types.CodeType:
            yield from words_in(constant)


def names_of(code: types.CodeType, *operations: str) -> Iterator[str]:
    """Yield the names that these operations act on, here or in nested code. `dis` takes fifty times as long."""
    for inner in codes_in(code):
        steps = inner.co_code
        opcodes = steps[::2]
        for operation in operations:
            at, shift = -1, sys.version_info >= _FLAGGED_SINCE.get(operation, (4,))
            while (at := opcodes.find(dis.opmap[operation], at + 1)) >= 0:
                high = steps[2 * at - 1] if at and opcodes[at - 1] == dis.EXTENDED_ARG else 0
                yield inner.co_names[(high << 8 | steps[2 * at + 1]) >> shift]


def globals_of(code: types.CodeType) -> set[str]:
    return set(names_of(code, "LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"))


def function_in(method: object) -> types.FunctionType | None:
    """Return the function behind a property and any decorators."""
    seen = set()
    while id(method) not in seen:
        seen.add(id(method))
        if issubclass(type(method), property):
            method = member(property, "fget").__get__(method)
        elif type(method) is staticmethod or type(method) is classmethod:
            method = method.__func__
        elif not issubclass(type(method), type):
            method = records.dict_of(method).get("__wrapped__", method)
    return method if type(method) is types.FunctionType else None


def used_by(cls: type, method: str) -> list[types.FunctionType]:
    """Return a method, and the methods and properties that it may use."""
    functions, names, namespaces = [], [method], list(map(records.members_of, bases(cls)))
    for name in names:
        for function in filter(None, (function_in(namespace.get(name)) for namespace in namespaces)):
            functions.append(function)
            names += set(words_in(function.__code__)).difference(names)
    return functions


@functools.lru_cache(maxsize=1024)
def ahead_of(code: types.CodeType, offset: int) -> tuple[set[str], set[str], bool]:
    """Look at what can follow the instruction at this offset.

    Returns the variables that it may read before it assigns them, those that it may assign, and whether the
    instruction lies inside a `for` loop.
    """
    steps = list(dis.get_instructions(code))
    index = {step.offset: at for at, step in enumerate(steps)}
    start = max(at for at, step in enumerate(steps) if step.offset <= max(offset, 0))
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())

    def after(at: int) -> list[int]:
        step = steps[at]
        found = [index[one.target] for one in handlers if one.start <= step.offset < one.end]
        found += [index[step.argval]] if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs else []
        return found if step.opname in (*_ENDS, *_ALWAYS_JUMPS) or at + 1 == len(steps) else [*found, at + 1]

    def uses_until_assigned(variable: str | None) -> set[tuple[str, str]]:
        reached, found = [start], set[tuple[str, str]]()
        for at in reached:
            uses = _uses(steps[at])
            if uses[:1] != [("STORE", variable)]:
                found.update(uses)
                reached += (one for one in after(at) if one not in reached)
        return found

    uses = uses_until_assigned(None)
    live = {name for how, name in uses if how == "LOAD" and (how, name) in uses_until_assigned(name)}
    is_in_loop = any(step.opname == "FOR_ITER" and step.offset <= offset < step.argval for step in steps)
    return live, {name for how, name in uses if how == "STORE"}, is_in_loop


def _uses(step: dis.Instruction) -> list[tuple[str, str]]:
    """Return "LOAD" or "STORE" with each variable of an instruction. Python 3.13 joins two into one."""
    if not any(word in step.opname for word in ("_FAST", "_DEREF", "_CLOSURE")):
        return []
    names = step.argval if type(step.argval) is tuple else (step.argval,)
    return list(zip((word for word in step.opname.split("_") if word in ("LOAD", "STORE")), names, strict=False))
