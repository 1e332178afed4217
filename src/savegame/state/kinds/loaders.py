"""torch's DataLoader, and the iterators that `savegame.batches` hands out for it while a run follows loaders.

A loader has no position of its own. Its iterator is saved as the loader and a `Position`, and is built from the two.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from savegame.arrays import bulk
from savegame.format.graph import Node
from savegame.state.kinds import outputs
from savegame.state.kinds.base import MISSING, Accepts, Captured, Handler, Kind, Place, Saved, Scope
from savegame.state.objects import records
from savegame.state.objects.lineage import class_name, imported, is_a, lineage, member

_ITERATOR_CLASS = "savegame.batches.bare:LoaderIterator"
_ADAPTER = Kind("record", Accepts.GAPS)  # accelerate's wrapper, whose `state_dict` raises unless it wraps torchdata's

# By the `id` of each loader that has been read: returns the reason of each gap that outlasts its iterators, by name.
lasting_gaps: dict[int, Callable[[], dict[str, str]]] = {}


@dataclass
class Position:
    """All that it takes to bring an iterator back to its batch. Only the iterator knows what `state` means."""

    state: Any


def kind_of(cls: type) -> Kind | None:
    if cls is Position:
        return _POSITION
    if "accelerate.DataLoaderAdapter" in lineage(cls):
        return Kind("record", refine=lambda one: None if vars(one).get("use_stateful_dataloader") else _ADAPTER)  # type: ignore[arg-type,return-value]
    return ITERATOR if is_iterator_class(cls) else None


def is_iterator_class(cls: type) -> bool:
    return class_name(cls) == _ITERATOR_CLASS


def is_idle(loader: Any) -> bool:
    """Return True for a DataLoader that hides no position: it is between epochs, or its iterators are values."""
    own = records.dict_of(loader)
    if "_iterator" not in own or member(type(loader), "state_dict") is not None:
        return False
    if own["_iterator"] is not None:
        return is_iterator_class(type(own["_iterator"]))
    if member(type(loader), "_get_iterator").__module__.startswith("savegame."):
        return True
    sampler = bulk.boxed([own["sampler" if own["batch_sampler"] is None else "batch_sampler"]], 1)
    if bulk.count_holders(sampler)[0] == 1:  # an iterator would hold it too
        return True
    classes = bulk.by_class(gc.get_objects())
    iterators = (one for cls, _, alike in classes if outputs.is_loader_class(cls) for one in alike)
    return not any(
        records.dict_of(one).get("_index_sampler") is sampler[0] and not _has_ended(one) for one in iterators
    )


def _has_ended(iterator: Any) -> bool:
    own = records.dict_of(iterator)
    return getattr(own["_sampler_iter"], "gi_frame", True) is None and not own.get("_tasks_outstanding")


class LoaderIteratorHandler(Handler):
    """A restore only hands an iterator its state. It calls `settle` once the dataset and the samplers are restored."""

    name = "loader iterator"
    place = Place.LOOSE
    builds = True
    per_rank = True
    accepts = Accepts.GAPS

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=False)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        state, gaps = (None, []) if scope.starts else obj.take_position()
        return Captured({"loader": obj.loader, "position": Position(state)}, gaps=gaps)

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return {"loader": obj.loader}

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        cls = imported(_ITERATOR_CLASS)

        def build(state: Any) -> Any:
            has_loader = is_a(state.get("loader"), "torch.DataLoader")  # `load` gives none
            return self.restore(cls(), state, {}) if has_loader else state

        return cls and build

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        obj.put_position(state["loader"], state["position"].state)
        return obj


class PositionHandler(Handler):
    name = "loader position"
    builds = True

    def scope(self, outer: Scope) -> Scope:
        return Scope(private=True, opaque=True)

    def capture(self, obj: Position, scope: Scope) -> Captured:
        return Captured(obj.state)

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        return Position

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        return Position(state)


ITERATOR, _POSITION = LoaderIteratorHandler(), PositionHandler()
BUILDERS = (ITERATOR, _POSITION)
