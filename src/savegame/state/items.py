"""What users wrap their objects in to say how they are saved.

The *census* is all that a run can reach beyond the states of its items (`state/census/`).
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from savegame.errors import UnsupportedValueError
from savegame.policy import quantities
from savegame.state.objects import frames, own_buffers, records
from savegame.state.objects.lineage import bases, class_name, inherits, member, per_class, short_name

_ROUTINES = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.MethodWrapperType)


class AbsentError(UnsupportedValueError):
    """`attrs` names something that is not there. The capture puts the path in front of the message."""

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        super().__init__(
            f"{type(target).__name__} has no {name!r}. Check the spelling, or give it a first value (None will do) "
            "before the Checkpointer is made."
        )


def is_configuration(value: Any) -> bool:
    """Return True for functions, methods, partials, classes and modules, which a script sets up at every start."""
    return is_routine_class(type(value))


@per_class
def is_routine_class(cls: type) -> bool:
    is_descriptor = member(cls, "__get__") is not None and member(cls, "__set__") is None
    return inherits(cls, (*_ROUTINES, type, types.ModuleType)) or is_descriptor or short_name(cls).endswith(".partial")


class Attrs:
    def __init__(self, target: Any, names: tuple[str, ...]) -> None:
        self.target = target
        self.names = names

    def read(self) -> dict[str, Any]:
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
                raise AbsentError(name, self.target) from None
        return values

    def looks_after(self) -> set[str]:
        """Return the attributes that the census has no need to watch."""
        return set(self.names)

    def write(self, name: str, value: Any) -> None:
        if isinstance(self.target, MutableMapping):
            self.target[name] = value
        elif self.names and not getattr(getattr(self.target, "__dataclass_params__", None), "frozen", False):
            setattr(self.target, name, value)
        else:
            records.set_field(self.target, name, value)


def attrs(obj: Any, *names: str) -> Attrs:
    """Return an item that is read and assigned by name, so that it does not matter if the loop rebinds those names.

    Args:
        obj: An object or a mapping. `globals()` and `locals()` stand for the variables of a script and of a function.
        *names: The attributes or keys to save. With none, all are saved except functions, classes and modules.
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
    while issubclass(type(value), Wrapper):
        value = value.item
    return value


class Ring(Wrapper):
    """An item whose arrays are written as a ring, which spares a save from hashing them.

    You promise that the i-th row ever written goes to index `i % len(array)`, and that no other row changes.

    Args:
        item: The buffer.
        arrays: The paths below the item of the arrays that keep the promise. None means all.
        written: A function that returns the number of rows ever written. It must never decrease.
        margin: How many rows on either side of the written ones may change too.
        axis: The axis along which rows are counted. It is 1 for a buffer of shape `[envs, time, ...]`.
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


class Explained(Inexact):
    """A gap that one of savegame's own items has found. It wraps the reason."""


class PerRank(Wrapper):
    pass


def inexact(item: Any) -> Inexact:
    """Declare that `item` is only part of some state. It is restored, and `ckpt.resumed.exact` will be false."""
    return Inexact(item)


def per_rank(item: Any) -> Any:
    """Declare that `item` differs between the ranks of torch or JAX, so that each rank saves its own.

    Of a sharded module, each rank saves its own buffers, and the shards are saved as without this.
    """
    return own_buffers.with_own_buffers(item) if own_buffers.is_sharded_module(item) else PerRank(item)


@dataclass(frozen=True)
class Registered:
    cls: type
    save: Callable[[Any], Any]
    load: Callable[..., Any]
    in_place: bool


REGISTRY: dict[str, Registered] = {}  # by class name


def register(cls: type, *, save: Callable[[Any], Any], load: Callable[..., Any]) -> None:
    """Teach savegame a type that holds more than its attributes.

    Args:
        cls: The class.
        save: `save(obj)` returns the object's state, made of values that savegame can store.
        load: `load(obj, state)` restores a live object in place. Or `load(state)` builds a new one, which also works
            where there is no live object, as in a list that has grown.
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
    REGISTRY[class_name(cls)] = Registered(cls, save, load, in_place)


def registered(cls: type) -> Registered | None:
    """Return what is registered for a class or one of its bases.

    A subclass can be restored in place by its base's functions, but not built by them.
    """
    for base in bases(cls) if REGISTRY else ():
        found = REGISTRY.get(class_name(base))
        if found and (found.in_place or base is cls):
            return found
    return None
