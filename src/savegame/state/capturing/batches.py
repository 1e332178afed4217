"""What a form makes of a list of objects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from savegame.arrays import Leaf, bulk
from savegame.arrays.bulk import Picks
from savegame.arrays.leaf import GoneError
from savegame.state.kinds.base import Kind, Scope
from savegame.state.objects import sharded

VALUE = Kind("value")


class Batch(NamedTuple):
    """Some of the objects that a form was given, as rows of one table."""

    type: str
    picks: Picks = None
    head: dict[str, Any] = {}  # noqa: RUF012
    children: list[Any] | None = None  # of all its rows, one after the other
    counts: list[int] | None = None  # of the children of each row
    data: Any = None  # a list or an array with a value for each row
    scope: Scope | None = None  # of the children, if it is another
    made_up: Sequence[Any] = ()  # those of the children that only stand for attributes


class Redirect(NamedTuple):
    """Some of the objects, which have proved to be of another kind than their class."""

    kind: Kind
    picks: Picks


class Flaw(NamedTuple):
    """Why a value cannot be saved: as a gap's reason, and as an error where no gap is accepted."""

    reason: str
    refusal: str | None = None  # None if it is a gap anywhere
    is_fatal: bool = False  # it is an error anywhere
    is_gone: bool = False


class Arrays(NamedTuple):
    """The data of a batch of arrays: a leaf for each, or one leaf that they are all like."""

    leaves: list[Leaf]
    size: int  # type: ignore[assignment]
    scope: Scope
    shard: sharded.ShardPlacement | None = None


@dataclass(eq=False)
class Literal:
    """A node that is given as it is to be stored."""

    type: str
    head: dict[str, Any] = field(default_factory=dict)
    children: list[Any] = field(default_factory=list)
    info: dict[str, Any] | None = None
    scope: Scope | None = None


Results = Iterator[Batch | Redirect]


def flawed(picks: Picks, size: int, flaw: Flaw) -> Batch:
    return Batch("keep", picks, data=[flaw] * (size if picks is None else len(picks)))


def unstorable(error: TypeError) -> Flaw:
    return Flaw(f"cannot be stored: {error}", str(error), is_gone=isinstance(error, GoneError))


def parents_of(name: str, picks: Picks, head: dict[str, Any], rows: Sequence[Any], **more: Any) -> Batch:
    """Return the batch of objects whose children are these rows."""
    return Batch(name, picks, head, bulk.joined(rows), list(map(len, rows)), **more)
