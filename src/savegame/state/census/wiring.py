"""*Wiring* is what belongs to a library that shows, compiles or drives a run. The census only passes through it.

On the way it looks for what is the user's: functions, classes, and what a subclass adds to a library's object.
"""

from __future__ import annotations

import gc
import types
from collections.abc import Container, Iterator
from itertools import chain
from typing import Any

from savegame.arrays import bulk
from savegame.state.census.sorts import Role, sort_of
from savegame.state.kinds import modules, outputs
from savegame.state.objects import bytecode, records, territory
from savegame.state.objects.lineage import bases, is_a, module_of, package, per_class
from savegame.state.objects.territory import Owner

_NEUTRAL = ("builtins", "abc", "typing")  # whose classes give an object no attributes


class Wiring:
    """Finds the user's objects behind wiring.

    Args:
        own_packages: Those that are the user's, though they are installed.
        framework: The packages of the framework that an adapter knows. Without any, it knows every library's class.
        known: The `id` of each object that needs no finding.
        hooks: The framework's base classes of callbacks. Their objects are claimed even if only a later call uses them.
    """

    def __init__(
        self,
        own_packages: Container[str],
        framework: tuple[str, ...],
        known: Container[int],
        hooks: tuple[type, ...] = (),
    ) -> None:
        self.hooks = hooks
        self.claimed: dict[int, type] = {}  # by `id`: the class of each object of a framework, which its adapter saves
        self._own, self._framework, self._known = own_packages, framework, known
        self.beyond: list[Any] = []
        self._packages: set[str] = set()  # of the objects at which a search began
        self._passed: dict[int, Any] = {}
        self._bases: dict[int, list[type]] = {}

    def is_users(self, cls: type) -> bool:
        return territory.owner_of_module(module_of(cls), self._own) is Owner.USER

    def library_bases(self, cls: type) -> list[type]:
        """Return the bases whose attributes are wiring. The class is *extended* if it is not one of them itself."""
        if id(cls) not in self._bases:
            foreign = [base for base in bases(cls) if not self.is_users(base) and package(base) not in _NEUTRAL]
            first = next((at for at, base in enumerate(foreign) if package(base) in self._framework), 0)
            self._bases[id(cls)] = foreign[first:]
        return self._bases[id(cls)]

    def is_extended(self, cls: type) -> bool:
        return package(cls) not in _NEUTRAL and not any(cls is base for base in self.library_bases(cls))

    def names_of(self, cls: type) -> frozenset[str]:
        """Return the attributes that belong to the library."""
        return frozenset().union(*map(_assigned_by, self.library_bases(cls)))

    def parts_of(self, value: Any) -> list[Any]:
        """Return what one of its objects holds for the library."""
        if not self.is_extended(type(value)):
            return gc.get_referents(value)
        names = self.names_of(type(value))
        return [inner for name, inner in records.fields_of(value).items() if name in names]

    def behind(self, level: list[Any], *, claims: bool = False, is_used: bool = True) -> Iterator[Any]:
        """Yield what is the user's in and below these. With `claims`, the libraries' objects are a framework's.

        If the loop uses them, it does not therefore use all that they lead to. The rest is left in `beyond`.
        """
        self._packages.update(package(base) for one in level for base in bases(type(one)))
        while level:
            below: list[Any] = []
            for cls, _, alike in bulk.by_class(level):
                role = sort_of(cls, alike[0]).role
                if role in (Role.CONSTANT, Role.ARRAY, Role.MODULE) or (role is Role.OURS and not self.is_users(cls)):
                    continue
                new = {id(one): one for one in alike if id(one) not in self._passed and id(one) not in self._known}
                self._passed |= new
                found = self.beyond if is_used and self._leads_astray(cls) else below
                yield from self._sift(cls, role, list(new.values()), found, claims)
            level = below

    def _leads_astray(self, cls: type) -> bool:
        """Return True for a logger, and for the objects of some other library, such as one that handles signals."""
        is_librarys = territory.owner_of_module(module_of(cls), self._own) is Owner.LIBRARY
        return only_shows(cls) or (is_librarys and self._packages.isdisjoint(map(package, bases(cls)[:-1])))

    def _sift(self, cls: type, role: Role, values: list[Any], below: list[Any], claims: bool) -> Iterator[Any]:
        if role is Role.CLASS:
            yield from filter(self.is_users, values)
        elif role is Role.FUNCTION:
            for function in values:
                if territory.owner_of(function.__globals__, self._own) is Owner.USER:
                    yield function
                else:
                    below += parts_of_function(function)
        elif cls is dict:
            below += gc.get_referents(*(one for one in values if "__builtins__" not in one))  # which are globals
        elif package(cls) in _NEUTRAL or package(cls) == "collections":
            below += gc.get_referents(*values)
        else:
            if claims and self.library_bases(cls):
                self.claimed.update(dict.fromkeys(map(id, values), cls))
            is_trained = not claims and role is Role.UNIT and _is_trained(cls)
            if self.is_extended(cls) or role is Role.LOADER or is_trained:
                yield from values
            if not is_trained and (claims or not self.is_extended(cls)):
                below += chain.from_iterable(map(self.parts_of, values))


@per_class
def only_shows(cls: type) -> bool:
    """Return True for an output that runs none of the user's code for the loop, as a thread or a pool does."""
    return outputs.is_output_class(cls) and {"threading", "concurrent"}.isdisjoint(map(package, bases(cls)))


def parts_of_function(function: types.FunctionType) -> list[Any]:
    return [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]


def _is_trained(cls: type) -> bool:
    is_torchs = modules.is_module_class(cls) or any(base.__name__ == "Optimizer" for base in bases(cls))
    return is_torchs and not module_of(cls).startswith("torch.fx")


@per_class
def _assigned_by(cls: type) -> frozenset[str]:
    members = records.members_of(cls)
    functions = [*map(bytecode.function_in, members.values()), *(_setter(one) for one in members.values())]
    stored = (bytecode.names_of(one.__code__, "STORE_ATTR") for one in functions if one is not None)
    return frozenset(chain(members, chain.from_iterable(stored)))


def _setter(member: Any) -> types.FunctionType | None:
    return bytecode.function_in(member.fset) if type(member) is property else None


def dataset_behind(value: Any) -> Any:
    """Return the dataset of a loader's iterator, or None."""
    is_iterator = outputs.hides_state(value) and not is_a(value, "torch.DataLoader")
    return records.dict_of(value).get("_dataset") if is_iterator else None
