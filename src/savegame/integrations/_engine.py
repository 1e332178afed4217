"""What an adapter can ask of the graph engine, apart from a run."""

from __future__ import annotations

from typing import Any

from savegame.batches.by_index import ByIndex, can_skip
from savegame.batches.by_replay import ByReplay
from savegame.batches.epochs import Epochs
from savegame.errors import UnsupportedValueError
from savegame.saved.parts import Part
from savegame.state import items
from savegame.state.capturing.capture import Capture
from savegame.state.kinds import handler_of
from savegame.state.old_envs import OldEnv
from savegame.state.remote import ItemKeeper


def how_saved(value: Any) -> str | None:
    """Return what savegame takes `value` for, such as "module", "optimizer", "env", "generator" or "state_dict".

    It is "registered" if `savegame.register` was called for its class, and None for data and for plain objects.
    """
    handler = handler_of(value)
    return None if handler is None else handler.name


def gaps_in(item: Any, name: str) -> list[str]:
    """List the reasons why `item` could not be saved in full now, with paths that begin with `name`."""
    try:
        return [str(gap) for gap in Capture({name: item}).items[name].gaps]
    except UnsupportedValueError as error:
        return [str(error)]


def epochs_of(loader: Any, *, replay: bool = False) -> Epochs | None:
    """Wrap `loader` as `Batches` does, for a framework that begins each epoch, and calls `set_epoch`, by itself.

    The result has `begin()` for a new epoch, `fetch()` for its next batch or StopIteration, `state_dict()` and
    `load_state_dict()`. It is None for a loader that does not read by index, such as one over a stream. With
    `replay`, such a loader goes back to its batch by loading the earlier ones again. Set its `item` to the name
    of the item that holds it, if that hands it its state after the resume, so that an error can say what to skip.
    """
    if can_skip(loader):
        return ByIndex(loader, sets_epochs=False)
    return ByReplay(loader, sets_epochs=False) if replay else None


class Capsule:
    """Saves and restores an item that a Checkpointer cannot reach: one in a worker, or one that is built late.

    `name` begins the paths in its messages. With `as_env`, the item's values are treated like the attributes of an env.
    Keep one Capsule for as long as its item lives, since it remembers the item's start.
    """

    def __init__(self, name: str, *, as_env: bool = False) -> None:
        self._keeper = ItemKeeper(name, in_env=as_env)
        self._as_env = as_env

    def take(self, item: Any) -> tuple[Any, list[str]]:
        """Return the state of `item` and its gaps. The state can be pickled, and returned from a `state_dict`."""
        part = self._keeper.take(item)
        gaps, part.item.gaps = [str(gap) for gap in part.item.gaps], []
        return part, gaps

    def put(self, item: Any, state: Any) -> None:
        """Restore a `state` from `take` into `item`."""
        if isinstance(state, Part):
            self._keeper.put(item, state, bare=self._as_env)
        elif self._as_env:
            self._keeper.put(item, OldEnv(*state), bare=True)
        else:
            _put_format_1(item, state)


def _put_format_1(item: Any, state: Any) -> None:
    """Restore a state of format 1, in which adapters stored each kind of object in a way of its own."""
    if isinstance(item, dict):
        for name, inner in item.items():
            _put_format_1(inner, state[name])
    elif isinstance(item, items.Attrs):
        vars(item.target).update(state)
    elif entry := items.registered(type(item)):
        entry.load(item, state)
    elif how_saved(item) == "env":
        ItemKeeper("env").put(item, OldEnv(state[0], state[1], not state[2]))
    elif not isinstance(item, items.Inexact):
        item.load_state_dict(state)
