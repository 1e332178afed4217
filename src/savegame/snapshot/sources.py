"""What a snapshot is taken of: the arrays of each item, with what is known about them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from savegame.arrays import Leaf, Rows
from savegame.format.manifest import Gap, Item
from savegame.format.sharing import Link, View
from savegame.format.specs import ArraySpec, FileSpec


@dataclass(eq=False)
class Group:
    """Arrays that share a file, keyed by their path below `name`."""

    name: str
    whole: bool = False  # never cut or compressed: a module's or optimizer's tensors
    health: str | None = None  # "module" or "optimizer", if NaN in it makes a checkpoint unhealthy
    classify: Callable[[], Callable[[Leaf], int]] | None = None  # tells tensors that change at different rates


@dataclass(frozen=True)
class RingHint:
    """A `Ring`'s promise at one moment."""

    written: int
    margin: int
    axis: int = 0


@dataclass(slots=True)
class Array:
    """One live array of an item."""

    leaf: Leaf
    name: str
    group: Group
    same: int | None = None  # an earlier array that is the same memory
    order: list[int] | None = None
    ring: RingHint | None = None
    steady: bool = False
    is_column: bool = False  # it has a value for each of many objects, and shifts when they do
    mapped: dict[str, Any] | None = None
    steps: list[int] | None = None

    def spec(self) -> ArraySpec:
        """Return its description in the manifest, without where it lies."""
        leaf = self.leaf
        return ArraySpec(
            self.name,
            leaf.kind,
            leaf.dtype,
            leaf.shape,
            device=None if leaf.device == "cpu" else leaf.device,
            grad=leaf.is_trainable() or None,
            order=self.order,
            steps=self.steps,
            same=self.same,
            rows=isinstance(leaf, Rows) or None,
            steady=self.steady or None,
            traits=(leaf.traits or None) if leaf.immutable else None,
            mapped=self.mapped,
        )


@dataclass
class Encoded:
    """An item as a capture leaves it. The fields are those of `Item`."""

    encode: Callable[[], Any]  # gives `graph`, and adds its long columns to `arrays`
    arrays: list[Array]
    gaps: list[Gap] = field(default_factory=list)
    origins: dict[str, int | str] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)
    views: list[View] = field(default_factory=list)
    firsts: str | None = None

    @cached_property
    def graph(self) -> Any:
        return self.encode()

    def finish(self) -> dict[int, Array]:
        """Encode the graph, unless that has been done. Return the arrays that this adds, by their indexes."""
        first = len(self.arrays)
        _ = self.graph
        return dict(enumerate(self.arrays[first:], first))

    def item(self, specs: list[ArraySpec], files: list[FileSpec]) -> Item:
        """Return the item for the manifest, once its arrays lie in these files."""
        return Item(self.graph, specs, files, self.gaps, self.origins, self.links, self.views, self.firsts)
