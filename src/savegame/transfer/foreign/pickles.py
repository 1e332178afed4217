"""Reads a pickle as a description of what it would do, and does none of it.

The pickle machine never gets hold of a real class or function. Every name that it asks for becomes a `Name`, and every
call a `PickledCall`, so there is nothing in its reach that could run.
"""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar

from savegame.errors import UnsupportedValueError

_CHUNK_BYTES = 16 << 20
_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
    "cloudpickle.cloudpickle_fast": "cloudpickle.cloudpickle",
}
_CLASS_MAKERS = ("cloudpickle.cloudpickle:_make_skeleton_class", "cloudpickle.cloudpickle:_make_skeleton_enum")


@dataclass(frozen=True)
class Name:
    """A class, function or constant, as "module:name"."""

    text: str


@dataclass(eq=False, slots=True)
class Persistent:
    """A reference to data outside the pickle: in torch's files, a storage."""

    key: Any


@dataclass(eq=False, slots=True)
class PickledCall:
    """An object that the pickle would make, with all that it would then put into it."""

    name: str
    args: tuple[Any, ...]
    new: bool = False  # made by `__new__`, so `name` is a class
    state: Any = None
    elements: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append

    def extend(self, elements: list[Any]) -> None:
        self.elements += elements

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))


def _describe(target: Any, args: Any, *, new: bool = False) -> PickledCall | Name:
    """Describe the call of `target`, seeing through the helpers with which pickle makes an object of a class."""
    if isinstance(target, Persistent) and target.key[0] == "module":  # old torch files add the class's source text
        target = target.key[1]
    if not isinstance(target, Name | PickledCall) or type(args) is not tuple:
        raise ValueError("it calls something that is not callable")
    name = target.text if isinstance(target, Name) else f"{target.name}()"
    first = args[0] if args else None
    if isinstance(first, Name):
        if name == "builtins:getattr" and len(args) == 2 and type(args[1]) is str:
            return Name(f"{first.text}.{args[1]}")
        if name == "copyreg:__newobj__":
            return PickledCall(first.text, args[1:], True)
        if name == "copyreg:_reconstructor":
            base = args[2]
            if type(base) is dict:
                return PickledCall(first.text, (), True, pairs=list(base.items()))
            if type(base) is list:
                return PickledCall(first.text, (), True, elements=base)
            return PickledCall(first.text, () if base is None else base if type(base) is tuple else (base,), True)
        if name == "tensordict._reductions:_make_td":
            return PickledCall(first.text, (), True, args[1])
    if name in _CLASS_MAKERS:  # a class that was defined in the script, and pickled with its code
        return Name("__main__:" + next((arg for arg in args if type(arg) is str), "?"))
    return PickledCall(name, args, new)


# The C unpickler has no hooks for calls, and one flipped bit can make it allocate tens of gigabytes for its memo.
_Machine: Any = pickle._Unpickler  # type: ignore[attr-defined]


class _BoundedFile:
    """A file that raises EOFError for a read past its end.

    A damaged length must not be taken for a lack of memory, nor a short read for other damage.
    """

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._read, self._size = file.read, size
        self.readline = file.readline

    def read(self, count: int) -> bytes:
        if count > self._size or len(data := self._read(count)) < count:
            raise EOFError
        return data


class _Describer(_Machine):  # type: ignore[misc]
    """Python's unpickler, with each instruction that would import or call something replaced by a description."""

    def __init__(self, file: IO[bytes], size: int, referred: list[Persistent]) -> None:
        super().__init__(_BoundedFile(file, size), encoding="latin1")  # how Python 2's strings keep NumPy's bytes
        self._size = size
        self._referred = referred

    def find_class(self, module: str, name: str) -> Name:
        if module.endswith("joblib.numpy_pickle"):  # its arrays lie outside the pickle, or between its instructions
            raise UnsupportedValueError("it was written by joblib. If you trust it, open it with joblib.load().")
        return Name(f"{_MODULES.get(module, module)}:{name}")

    def get_extension(self, code: int) -> None:
        self.append(Name(f"copyreg:extension {code}"))

    def persistent_load(self, key: Any) -> Persistent:
        self._referred.append(Persistent(key))
        return self._referred[-1]

    def _instantiate(self, cls: Any, args: list[Any]) -> None:
        self.append(_describe(cls, tuple(args)))

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = _describe(self.stack[-1], args)

    def _new(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = _describe(self.stack[-1], args, new=True)

    def _new_with_keywords(self) -> None:
        keywords, args = self.stack.pop(), self.stack.pop()
        self.stack[-1] = _describe(self.stack[-1], (*args, keywords), new=True)

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], PickledCall):
            self.stack[-1].state = state
        elif not isinstance(self.stack[-1], Name):  # of a class or function only the name is kept
            raise ValueError("it sets the state of something that is not an object")

    def _next_buffer(self) -> None:
        raise UnsupportedValueError("its arrays were pickled out of band, so they are not in this file.")

    def _bytearray(self) -> None:
        count = int.from_bytes(self.read(8), "little")
        if count > self._size:
            raise EOFError
        data = bytearray(count)
        for start in range(0, count, _CHUNK_BYTES):  # a replay buffer is never in memory twice
            chunk = self.read(min(_CHUNK_BYTES, count - start))
            if len(chunk) != min(_CHUNK_BYTES, count - start):
                raise EOFError
            data[start : start + len(chunk)] = chunk
        self.append(data)

    dispatch: ClassVar[dict[int, Any]] = {
        **_Machine.dispatch,
        pickle.REDUCE[0]: _reduce,
        pickle.NEWOBJ[0]: _new,
        pickle.NEWOBJ_EX[0]: _new_with_keywords,
        pickle.BUILD[0]: _build,
        pickle.BYTEARRAY8[0]: _bytearray,
        pickle.NEXT_BUFFER[0]: _next_buffer,
    }


def describe(file: IO[bytes], size: int, referred: list[Persistent] | None = None) -> Any:
    """Describe the next pickle in a file of `size` bytes.

    The result is made of plain containers and scalars, `Name`s, `PickledCall`s and `Persistent`s. The `Persistent`s are
    also added to `referred`.
    """
    try:
        return _Describer(file, size, [] if referred is None else referred).load()
    except KeyError as error:
        raise ValueError(f"its pickle has an unknown instruction ({error})") from None
