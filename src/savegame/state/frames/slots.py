"""Reads what Python shows of no frame: its cells, the iterators of its `for` loops, and its context managers.

They lie in one array, after the variables. Where that begins is found by looking at a frame whose contents are known.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import itertools
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TAG = 1  # from Python 3.14 on, this bit of a slot says that the reference is borrowed
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")
_TO_HANDLERS = ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")  # of Python 3.10


class OpenBlock(NamedTuple):
    """A `for` or a `with` that is under way."""

    is_loop: bool
    line: int | None
    depth: int  # of its slot on the stack


class HeldByBlock(NamedTuple):
    is_loop: bool
    line: int | None
    value: Any  # the iterator, or the context manager


def names_of(code: CodeType) -> list[str]:
    """Return the variable of each slot. Before Python 3.11, an argument that has a cell has two."""
    cells = (name for name in code.co_cellvars if sys.version_info < (3, 11) or name not in code.co_varnames)
    return [*code.co_varnames, *cells, *code.co_freevars]


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return the bound variables of a function. For one that closures share, that is its cell."""
    start = _start_of(frame, _offset())
    addresses = ((name, _word(start + _WORD * index)) for index, name in enumerate(names_of(frame.f_code)))
    return {name: _object_at(address) for name, address in addresses if address}


def held_by(frame: FrameType) -> list[HeldByBlock] | None:
    """Return what its blocks hold, from the outermost in. None if it is handling an exception."""
    step, _, blocks = _steps_of(frame.f_code).get(_instruction_at(frame.f_code, frame.f_lasti), (None, 0, ()))
    if step is None:
        return None
    start = _start_of(frame, _offset()) + _WORD * len(names_of(frame.f_code))
    return [HeldByBlock(block.is_loop, block.line, _value_of(block, start + _WORD * block.depth)) for block in blocks]


def kept_stack(frame: FrameType) -> range | None:
    """Return the slots of its stack that outlast the call which it is in. None if that is not known."""
    code = frame.f_code
    steps = _steps_of(code)
    step, depth, _ = steps.get(_instruction_at(code, frame.f_lasti), (None, 0, ()))
    if step is None or not (step.opname.startswith("CALL") or step.opname == "FOR_ITER"):
        return None
    return range(len(names_of(code)), len(names_of(code)) + depth + _effect(step, jump=False) - 1)


def calls_before(frame: FrameType) -> int:
    """Tell the calls of a function apart, in a way that outlasts an edit of its constants.

    Calls are counted in the source, since the compiler repeats the test of a `while` and the body of a `finally`.
    """
    code, places = frame.f_code, dict[int, tuple[int, int]]()
    steps = sorted((step for step, _, _ in _steps_of(code).values()), key=lambda step: step.offset)
    lines = {offset: line or 0 for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    for line, run in itertools.groupby(steps, lambda step: lines[step.offset]):
        calls = (step for step in run if step.opname.startswith("CALL") or step.opname == "FOR_ITER")
        places |= {step.offset: (line, number) for number, step in enumerate(calls)}
    here = places.get(_instruction_at(code, frame.f_lasti), (0, 0))
    return sum(place < here for place in set(places.values()))


def read(frame: FrameType, slot: int) -> list[Any]:
    """Return the value of a slot, or nothing if it is empty."""
    address = _word(_start_of(frame, _offset()) + _WORD * slot)
    return [_object_at(address)] if address else []


def write(frame: FrameType, slot: int, value: Any) -> None:
    """Put a value into a slot of a frame.

    The frame must stand still. What the slot held is never freed, since another slot may have borrowed it.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    ctypes.c_size_t.from_address(_start_of(frame, _offset()) + _WORD * slot).value = id(value)


def _value_of(block: OpenBlock, slot: int) -> Any:
    if block.is_loop:
        return _object_at(_word(slot))
    if sys.version_info >= (3, 14) and (owner := _word(slot + _WORD)):  # the function comes first, and then its object
        return _object_at(owner)
    return getattr(_object_at(_word(slot)), "__self__", None)


@functools.cache
def are_readable() -> bool:
    """Return False on a Python whose frames are laid out in a way that is not known here."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 15) or "t" in getattr(sys, "abiflags", ""):
        return False
    return _offset() > 0


@functools.cache
def _offset() -> int:
    """Return how far the first slot lies from the start of a frame's data, or 0."""

    def probe(first: object, second: object) -> int:
        frame, marks = sys._getframe(), [id(first), id(second)]
        size = FrameType.__basicsize__ + _WORD
        offsets = range(_WORD, size if sys.version_info < (3, 11) else size - object.__basicsize__, _WORD)
        try:
            for offset in offsets:
                if [_word(_start_of(frame, offset)), _word(_start_of(frame, offset + _WORD))] == marks:
                    return offset
            return 0
        finally:
            del frame

    return probe(object(), object())


def _start_of(frame: FrameType, offset: int) -> int:
    """Return the address that lies `offset` bytes into a frame's data.

    From Python 3.11 on, a frame object has its caller and then a pointer to its data.
    """
    return offset + (id(frame) if sys.version_info < (3, 11) else _word(id(frame) + object.__basicsize__ + _WORD))


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value & ~_TAG


def _object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value


def _instruction_at(code: CodeType, offset: int) -> int:
    """Return the offset of the instruction at `offset`.

    During a call, `f_lasti` may point into the caches that follow the instruction.
    """
    steps = code.co_code
    while offset > 0 and dis.opname[steps[offset]] == "CACHE":
        offset -= 2
    return offset


@functools.lru_cache(maxsize=256)
def _steps_of(code: CodeType) -> dict[int, tuple[dis.Instruction, int, tuple[OpenBlock, ...]]]:
    """Return each instruction that can be reached without an exception, with the stack's depth and its open blocks."""
    steps = list(dis.get_instructions(code))
    index = {step.offset: at for at, step in enumerate(steps)}
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    found: dict[int, tuple[dis.Instruction, int, tuple[OpenBlock, ...]]] = {}
    unvisited: list[tuple[int, int, tuple[OpenBlock, ...]]] = [(0, 0, ())]
    while unvisited:
        at, depth, blocks = unvisited.pop()
        step = steps[at]
        if step.offset in found:
            continue
        blocks = tuple(block for block in blocks if block.depth < depth)
        found[step.offset] = step, depth, blocks
        if (slot := _slot_opened_by(step, depth)) is not None and not any(one.depth == slot for one in blocks):
            blocks = (*blocks, OpenBlock(step.opname == "FOR_ITER", lines.get(step.offset), slot))
        if (step.opcode in dis.hasjrel or step.opcode in dis.hasjabs) and step.opname not in _TO_HANDLERS:
            unvisited.append((index[step.argval], depth + _effect(step, jump=True), blocks))
        if step.opname not in (*_ENDS, *_ALWAYS_JUMPS) and at + 1 < len(steps):
            unvisited.append((at + 1, depth + _effect(step, jump=False), blocks))
    return found


def _slot_opened_by(step: dis.Instruction, depth: int) -> int | None:
    if step.opname in ("FOR_ITER", "SETUP_WITH", "BEFORE_WITH"):
        return depth - 1
    return depth - 2 if step.opname == "LOAD_SPECIAL" and step.argrepr == "__exit__" else None


def _effect(step: dis.Instruction, *, jump: bool) -> int:
    if step.opname in ("GEN_START", "RETURN_GENERATOR"):  # the first `next` puts None on the stack
        return int(step.opname == "RETURN_GENERATOR")
    return dis.stack_effect(step.opcode, step.arg, jump=jump)
