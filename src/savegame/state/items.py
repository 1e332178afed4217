"""What users wrap their objects in to say how they are saved."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from savegame.errors import UnsupportedValueError
from savegame.policy import quantities
from savegame.state import frames, records


def is_configuration(value: Any) -> bool:
    """Code is set up by the script at every start, and is not state."""
    return inspect.isroutine(value) or isinstance(value, type | types.ModuleType) or type(value).__name__ == "partial"


class Attrs:
    def __init__(self, target: Any, names: tuple[str, ...]) -> None:
        self.target = target
        self.names = names

    def read(self, path: str) -> dict[str, Any]:
        if not self.names:
            found = self.target if isinstance(self.target, Mapping) else records.fields_of(self.target)
            return {
                name: value
                for name, value in found.items()
                if not is_configuration(value) and not str(name).startswith("__")
            }
        values = {}
        for name in self.names:
            try:
                values[name] = self.target[name] if isinstance(self.target, Mapping) else getattr(self.target, name)
            except (KeyError, AttributeError):
                raise UnsupportedValueError(
                    f"{path}.{name}: {type(self.target).__name__} has no {name!r}. Check the spelling, or give it a "
                    "first value (None will do) before the Checkpointer is made."
                ) from None
        return values

    def write(self, name: str, value: Any) -> None:
        if isinstance(self.target, MutableMapping):
            self.target[name] = value
        elif self.names and not getattr(getattr(self.target, "__dataclass_params__", None), "frozen", False):
            setattr(self.target, name, value)
        else:
            records.set_field(self.target, name, value)


def attrs(obj: Any, *names: str) -> Attrs:
    """An item made of the named attributes of `obj` (all of them if none is named), or named keys of a mapping.

    They are read and assigned by name, so it does not matter if the loop rebinds them. `globals()` and `locals()`
    stand for the variables of a script and of a function.
    """
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'attrs() takes each name as a string, as in attrs(buffer, "pos", "full"), not {names!r}')
    if frame := frames.function_of(obj):
        if not names:
            raise TypeError('attrs(locals()) needs the names of the variables, as in attrs(locals(), "obs", "total").')
        obj = frames.FunctionVariables(frame)
    if isinstance(obj, Mapping):
        if not isinstance(obj, MutableMapping):
            raise TypeError(f"attrs() cannot assign to a {type(obj).__name__}")
    elif not names and not records.is_pure_python(obj.__class__) and type(obj) not in records.NAMESPACES:
        raise TypeError(f"A {type(obj).__name__} holds more than its attributes; name the ones to save.")
    for name in () if isinstance(obj, Mapping) else names:
        member = getattr(type(obj), name, None)
        if isinstance(obj, tuple) or (isinstance(member, property) and member.fset is None):
            raise UnsupportedValueError(f"{type(obj).__name__}.{name} cannot be assigned. Name what it is made from.")
    return Attrs(obj, names)


class Wrapper:
    """Says something about an item without changing what is stored for it."""

    def __init__(self, item: Any) -> None:
        self.item = item


def unwrap(value: Any) -> Any:
    while isinstance(value, Wrapper):
        value = value.item
    return value


class Ring(Wrapper):
    """An item, with the promise that its named arrays are written as a ring.

    The i-th row ever written goes to index `i % len(array)`, and nothing changes further than `margin` rows from
    those. `written()` gives the number of rows ever written. `arrays` are paths below the item; None means all.
    Rows are counted along `axis`, which is 1 for a buffer of shape `[envs, time, ...]`.
    """

    def __init__(
        self,
        item: Any,
        arrays: Iterable[str] | str | None = None,
        *,
        written: Callable[[], int],
        margin: int = 0,
        axis: int = 0,
    ) -> None:
        super().__init__(item)
        if not callable(written):
            raise TypeError("written must be a function that returns the number of rows ever written")
        self.arrays = None if arrays is None else (arrays,) if isinstance(arrays, str) else tuple(arrays)
        if not all(isinstance(name, str) for name in self.arrays or ()):
            raise TypeError("arrays must be the names of the arrays, not the arrays")
        self.written = written
        self.margin = quantities.count(margin, "margin", least=0)
        self.axis = quantities.count(axis, "axis", least=0)


class Inexact(Wrapper):
    pass


class PerRank(Wrapper):
    pass


def inexact(item: Any) -> Inexact:
    """An item that is restored, but is known not to be the whole truth. `ckpt.resumed.exact` will be false."""
    return Inexact(item)


def per_rank(item: Any) -> PerRank:
    """An item that differs between torch.distributed ranks, and is saved for each of them."""
    return PerRank(item)


@dataclass(frozen=True)
class Registered:
    cls: type
    save: Callable[[Any], Any]
    load: Callable[..., Any]
    in_place: bool


REGISTRY: dict[str, Registered] = {}  # by class name


def register(cls: type, *, save: Callable[[Any], Any], load: Callable[..., Any]) -> None:
    """Teach savegame a type. `save(obj)` returns its state.

    `load(obj, state)` restores a live object in place. `load(state)` builds a new one, which also works where
    there is no live object, as in a list that has grown.
    """
    if not isinstance(cls, type) or not callable(save) or not callable(load):
        raise TypeError("register() takes a class and two functions")
    if cls.__module__ == "builtins":
        raise ValueError(f"{cls.__name__} is built in; register a class of your own")
    try:
        inspect.signature(load).bind(None)
        in_place = False
    except TypeError:
        in_place = True
    except ValueError:  # native functions may have no signature
        in_place = False
    REGISTRY[records.class_name(cls)] = Registered(cls, save, load, in_place)


def registered(cls: type) -> Registered | None:
    """A subclass can be restored in place by its base's functions, but not built by them."""
    for base in cls.__mro__ if REGISTRY else ():
        found = REGISTRY.get(records.class_name(base))
        if found and (found.in_place or base is cls):
            return found
    return None
