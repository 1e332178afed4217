"""Makes an iterator that draws from files or folders into one whose position can be saved."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any, cast

from savegame.state import kinds
from savegame.state.kinds import iterators, outputs, readers
from savegame.state.objects import records, territory
from savegame.state.objects.lineage import lineage, member, package, per_class, short_name

_LISTERS = ("glob", "pathlib")  # their generators yield paths, and do nothing else
_LAYERS = ("enumerate", "zip", "map", "filter", "islice")
_MOST_ENTRIES = 100  # of a list that is searched for files


def saveable(iterator: Iterator[Any]) -> Iterator[Any]:
    """Return this iterator, or one with the same items."""
    follow_files([iterator])
    return cast(Iterator[Any], _replaced(iterator))


def follow_files(values: Iterable[Any]) -> None:
    """Make the position of each file state, if it is among these values or one of them is an iterator over it."""
    unvisited = [value for value in values if _may_read(type(value))]
    seen = set(map(id, unvisited))
    for value in unvisited:
        if outputs.is_file_class(type(value)):
            readers.follow(value)
            continue
        parts = (*gc.get_referents(value), *records.dict_of(value).values())
        for part in parts:
            is_short = type(part) in (tuple, list) and len(part) <= _MOST_ENTRIES
            is_own_frame = type(part) is types.FrameType and type(value) is types.GeneratorType
            if id(part) not in seen and (is_short or is_own_frame or _may_read(type(part))):
                seen.add(id(part))
                unvisited.append(part)


@per_class
def _may_read(cls: type) -> bool:
    """Return True for an iterator or a progress bar, other than a data loader's."""
    is_iterator = member(cls, "__next__") is not None or "tqdm.tqdm" in lineage(cls)
    return is_iterator and package(cls) not in ("torch", "savegame")


def _replaced(iterator: Any) -> Any:
    if _lists_a_folder(iterator):
        return readers.Listing(iterator)
    if kinds.kind_of(iterator).form == "unknown":
        return readers.Recounted(iterator)
    if kinds.kind_of(iterator) is iterators.ITERATOR and (recipe := iterators.recipe_of(iterator)):
        name, arguments, position = recipe
        new = tuple(_replaced(one) if name in _LAYERS and isinstance(one, Iterator) else one for one in arguments)
        if any(one is not other for one, other in zip(new, arguments, strict=True)):
            return iterators.build((name, new, position))
    return iterator


def _lists_a_folder(iterator: Any) -> bool:
    if type(iterator) is types.GeneratorType and iterator.gi_frame:
        return territory.name_of(iterator.gi_frame.f_globals).partition(".")[0] in _LISTERS
    return short_name(type(iterator)).endswith(".ScandirIterator")
