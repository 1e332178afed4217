"""What a snapshot is taken of: the arrays of each item, with what is known about them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from savegame.arrays import Leaf
from savegame.format.nodes import Node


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
    leaf: Leaf
    name: str
    group: Group
    same: int | None = None  # an earlier array that is the same memory
    order: list[int] | None = None
    ring: RingHint | None = None


@dataclass
class Encoded:
    tree: Node
    arrays: list[Array]
    inexact: list[str] = field(default_factory=list)
