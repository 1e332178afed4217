"""Values to nodes. Scalars are copied into the nodes at once; arrays are only listed, for the snapshot to copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from savegame.arrays import Leaf
from savegame.errors import unsupported
from savegame.format import limits
from savegame.format.manifest import Gap
from savegame.format.nodes import Node, join
from savegame.snapshot.sources import Array, Encoded, Group
from savegame.state import outputs, pytrees
from savegame.state.handlers.base import Handler, Scope
from savegame.state.visits import ID_BITS, Visit, Visits, split

_FAR_FROM_DEPTH = 32  # an object further down is set aside, so that a chain of any length can be stored
_WEIGHT_FILES = 32  # further groups of an item's JAX weights share one
_ANONYMOUS = Scope(private=True, anonymous=True)
Encode = Callable[[Any, str], Node]


class Encoder:
    """Encodes one item. This is its ids, scopes, arrays and gaps; subclasses give each kind of value its node."""

    def __init__(self, visits: Visits, names: Sequence[str], position: int, path: str, scope: Scope) -> None:
        """`names` are those of all items of the capture, and this is the one at `position`."""
        self.visits = visits
        self.names = names
        self.result = Encoded(None, [])
        self.group = Group(path)
        self.scope = scope
        self.takes_objects = False  # whether a plain object is saved by its attributes wherever it is met
        self.first_number = position << ID_BITS
        self.next_number = self.first_number + 1  # the first is kept for the item itself
        self.referred: set[str] = set()  # the other items that this one refers to
        self._path = path
        self.groups = 0
        self._array_at: dict[Any, tuple[int, int]] = {}  # the index and id, by memory
        self._weights: dict[tuple[str, str], Group] = {}  # of JAX arrays, by name and role
        self._depth = 0
        self._aside: list[tuple[Encode, Any, int, Scope, Group]] = []
        self._methods: list[tuple[dict[str, Any], Any, str]] = []  # with their nodes and paths
        self._root: Any = None

    def item(self, value: Any, root: Any) -> Encoded:
        """`root` is the key of the object that this item defines, wherever else it is met."""
        self._root = root
        self.result.tree = self.encode(value, self._path)
        self.finish()
        return self.result

    def finish(self) -> None:
        for index, (encode, value, number, scope, self.group) in enumerate(self._aside):  # noqa: B020
            node = self.within(scope, encode, value, join(self._path, f"$far.{index}"))
            self.result.far.append({**node, "id": number - self.first_number})
        self._aside.clear()
        for node, method, path in self._methods:  # by now their objects are met, if they are saved
            if (owner := self.visits.numbers.get(id(method.__self__))) is not None:
                node["v"] = self.reference(owner)
            else:
                self.unsaved_owner(method, path)
        self._methods.clear()

    def encode(self, value: Any, path: str) -> Node:
        raise NotImplementedError

    def anonymous(self, value: Any, path: str) -> Node:
        """For a value that was made to be stored."""
        return self.within(_ANONYMOUS, self.encode, value, path)

    # These run in every stall, where a context manager would cost as much as the work inside it.
    def nested(self, encode: Encode, value: Any, path: str) -> Node:
        if self._depth >= (_FAR_FROM_DEPTH + 8 if self.scope.in_columns else limits.DEPTH):
            raise unsupported(path[:120], f"nests deeper than {limits.DEPTH} levels")
        self._depth += 1
        try:
            return encode(value, path)
        finally:
            self._depth -= 1

    def within(self, scope: Scope, encode: Encode, value: Any, path: str) -> Node:
        outer, self.scope = self.scope, scope
        try:
            return encode(value, path)
        finally:
            self.scope = outer

    def grouped(self, group: Group, encode: Encode, value: Any, path: str) -> Node:
        outer, self.group = self.group, group
        self.groups += 1
        try:
            return encode(value, path)
        finally:
            self.group = outer

    def shared(self, encode: Encode, value: Any, path: str, key: Any = None, handler: Handler | None = None) -> Node:
        """The node of a mutable object where it is first met, and a reference to that everywhere else."""
        if self.scope.anonymous:
            return self.nested(encode, value, path)
        key, numbers = id(value) if key is None else key, self.visits.numbers
        number = numbers.get(key)
        if key == self._root:
            self._root = None
        elif number is not None:
            self.visits.singles.append(Visit(value, number, path, self.scope, False, handler))
            return self.reference(number)
        else:
            number = numbers[key] = self.take_numbers(1)
        assert number is not None
        far = self._depth >= _FAR_FROM_DEPTH and handler is None and not self.scope.in_columns
        self.visits.singles.append(Visit(value, number, path, self.scope, not far, handler))
        if far:
            self._aside.append((encode, value, number, self.scope, self.group))
            return self.reference(number)
        node = self.nested(encode, value, path)
        node["id"] = number - self.first_number
        return node

    def take_numbers(self, count: int) -> int:
        self.next_number += count
        return self.next_number - count

    def reference(self, number: int) -> dict[str, Any]:
        position, local = split(number)
        if number - local == self.first_number:
            return {"t": "ref", "to": local}
        self.referred.add(self.names[position])
        return {"t": "ref", "to": local, "item": self.names[position]}

    def mark(self) -> tuple[Any, ...]:
        lengths = len(self.result.arrays), len(self.result.gaps), len(self._aside), len(self._array_at)
        return self.visits.mark(), self.next_number, len(self._methods), *lengths

    def rewind(self, mark: tuple[Any, ...]) -> None:
        """Forget all that was encoded since `mark`."""
        visits, self.next_number, methods, arrays, gaps, aside, known = mark
        self.visits.rewind(visits)
        del self.result.arrays[arrays:], self.result.gaps[gaps:], self._aside[aside:], self._methods[methods:]
        while len(self._array_at) > known:
            self._array_at.popitem()

    def array(self, leaf: Leaf, path: str, *, may_overlap: bool = True) -> Node:
        """Each file and each item has the bytes of its own arrays, also of those that another has."""
        if leaf.grad and self.scope.in_columns:
            raise unsupported(path, "a tensor that requires grad must be restored in place")
        if len(leaf.shape) > limits.DIMENSIONS:
            raise unsupported(path, f"has more than {limits.DIMENSIONS} dimensions")
        arrays = self.result.arrays
        if leaf.immutable:
            return self._immutable(leaf, path)
        if self.scope.anonymous:
            arrays.append(Array(leaf, path, self.group, None, leaf.order()))
            return {"t": "array", "i": len(arrays) - 1}
        key = (
            (leaf.address, leaf.kind, leaf.dtype, leaf.shape, leaf.grad)
            if leaf.address and leaf.nbytes
            else (leaf.identity(), leaf.grad)
        )
        index, number = self._array_at.setdefault(key, (len(arrays), self.next_number))
        if not self.scope.private:
            self.visits.singles.append(Visit(leaf.value, number, path, self.scope, True))
        if index == len(arrays):
            self.next_number += 1
            if may_overlap:
                self.visits.arrays.append((leaf, number))
            arrays.append(
                Array(leaf, path, self.group, None, None if leaf.address else leaf.order(), None, not self.group.whole)
            )
        elif self.group.whole or arrays[index].group is not self.group:
            arrays.append(Array(leaf, path, self.group, index, leaf.order()))
            index = len(arrays) - 1
        return {"t": "array", "i": index, "id": number - self.first_number}

    def _immutable(self, leaf: Leaf, path: str) -> Node:
        """Nothing can tell one such array from its equal, so it has no id, and is shared only to save room."""
        arrays, group = self.result.arrays, self._group_of(path)
        index = len(arrays)
        if not self.scope.starts:
            index, _ = self._array_at.setdefault(leaf.identity(), (index, 0))
        if index == len(arrays) or group.whole or arrays[index].group is not group:
            same = None if index == len(arrays) else index
            index = len(arrays)
            arrays.append(Array(leaf, path, group, same, steady=not self.scope.anonymous))
        return {"t": "array", "i": index}

    def _group_of(self, path: str) -> Group:
        """JAX has no modules and optimizers, so weights are told by their names and by what holds them."""
        named, role = pytrees.weights_at(path), self.scope.role
        if self.group.whole or self.scope.in_env or not (named or role):
            return self.group
        name, role = named[0] if named else "", role or (named[1] if named else "")
        key = name or self._path, role
        if key not in self._weights:
            self._weights[key] = Group(key[0], True, role) if len(self._weights) < _WEIGHT_FILES else self._rest(role)
        return self._weights[key]

    def _rest(self, role: str) -> Group:
        return self._weights.setdefault((self._path, role), Group(self._path, True, role))

    def special(self, value: Any, path: str) -> Node:
        """A node for a value that has its own way of being saved, or NotImplemented."""
        return NotImplemented

    def columns(self, rows: list[Any], path: str, label: Callable[[int], str]) -> Node:
        """A node that holds a long sequence in few arrays, or None. `label` gives a row's path."""
        return None

    def is_plain_class(self, sample: Any) -> bool:
        """Whether objects like this one are saved as records of their attributes, with no more to it."""
        return False

    def unsaved_owner(self, method: Any, path: str) -> None:
        """For a bound method whose object the capture has not met."""

    def cannot(self, path: str, refusal: str, reason: str) -> Node:
        """For a value that cannot be saved: an error, or a gap and a node that keeps the live value."""
        if self.scope.in_columns or not self.scope.lenient:
            raise unsupported(path, refusal)
        self.result.gaps.append(Gap(path, reason))
        return {"t": "keep"}

    def code(self, value: Any, path: str) -> Node:
        if self.scope.in_columns:
            raise unsupported(path, "must keep its live value")
        name = outputs.name_of(value)
        self.visits.code.append((path, name, value))
        node: dict[str, Any] = {"t": "keep", "code" if outputs.is_code(value) else "output": name}
        if outputs.is_method(value):
            self._methods.append((node, value, path))
        return node
