"""The two ways in which a walk's arrays are stored: each as a *single*, or many of one layout as a *stack*."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from savegame.arrays import Leaf
from savegame.snapshot.sources import Group
from savegame.state.kinds.base import Scope
from savegame.state.objects import sharded


@dataclass(eq=False, slots=True)
class Single:
    node: int  # -1 for memory that only views lie in
    item: str
    leaf: Leaf
    scope: Scope
    shard: sharded.ShardPlacement | None = None
    is_pinned: bool = False  # it has its own bytes stored, whatever it overlaps
    index: int = 0  # among the item's arrays
    name: str = ""
    same: Single | None = None  # an earlier one of the same elements
    is_view: bool = False
    group: Group | None = None  # that of its dict, if that has a file of its own


@dataclass(eq=False)
class Stack:
    item: str
    leaf: Leaf  # that all its rows are like
    scope: Scope
    nodes: np.ndarray
    values: list[Any]
    index: int = 0
    views: list[int] = field(default_factory=list)  # the positions of the rows that are views, and so are left out


def layout_of(leaf: Leaf) -> tuple[Any, ...]:
    return leaf.kind, leaf.dtype, leaf.shape, leaf.device, leaf.layout()[1]
