"""Gymnasium environments and spaces, and Stable-Baselines3's vector envs."""

from __future__ import annotations

import copy
from typing import Any

from savegame.format import generators
from savegame.format.nodes import Node
from savegame.state.envs import layers, snapshots
from savegame.state.envs.take import Snapshot
from savegame.state.kinds import MISSING, Captured, Kind, Place

__all__ = ["kind_of"]

_NAMED_PROBLEMS = 3


def kind_of(value: Any) -> Kind | None:
    if layers.is_env(value):
        return EnvKind()
    return SpaceKind() if layers.is_space(value) else None


class SpaceKind(Kind):
    name = "space"

    def capture(self, obj: Any, path: str) -> Captured:
        return Captured([space._np_random for space in layers.subspaces(obj)])

    def live_state(self, obj: Any, path: str) -> Any:
        return MISSING

    def differences(self, obj: Any, node: Node, path: str) -> list[tuple[str, str]]:
        count = len(layers.subspaces(obj))
        fits = not isinstance(node["v"], list) or len(node["v"]) == count
        return [] if fits else [(path, f"saved with {len(node['v']) - 1} spaces inside, live with {count - 1}")]

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        for space, saved in zip(layers.subspaces(obj), state, strict=True):
            if saved is not None and generators.kind_of(space._np_random) == generators.kind_of(saved):
                generators.set_state(space._np_random, generators.state_of(saved))
            elif saved is not None:
                space._np_random = saved
        return obj


class EnvKind(Kind):
    name = "env"
    place = Place.SLOTS
    _live: Snapshot | None = None

    def capture(self, obj: Any, path: str) -> Captured:
        snapshot = snapshots.capture(obj)
        info = {"notes": snapshot.notes, "exact": not snapshot.problems}
        return Captured(snapshot.state, info, inexact=[_explain(snapshot.problems, path)] if snapshot.problems else [])

    def _look(self, obj: Any) -> Snapshot:
        self._live = self._live or snapshots.capture(obj)
        return self._live

    def live_state(self, obj: Any, path: str) -> Any:
        """For `skip` to take values from. A copy, since what may be filled in place is decided in `restore`."""
        return copy.deepcopy(self._look(obj).state)

    def differences(self, obj: Any, node: Node, path: str) -> list[tuple[str, str]]:
        saved, live = snapshots.layouts(node["info"]["notes"]), snapshots.layouts(self._look(obj).notes)
        unlike = [key for key in saved if live.get(key, saved[key]) != saved[key]]
        return [(f"{path}.{key}".rstrip("."), f"saved {saved[key]}, live {live[key]}") for key in unlike[:1]]

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        foreign = {id(claim.leaf.value) for claim in self.claims}
        snapshots.restore(obj, Snapshot(state, info["notes"], [] if info["exact"] else ["inexact"]), foreign)
        return obj


def _explain(problems: list[str], path: str) -> str:
    more = [f"and {len(problems) - _NAMED_PROBLEMS} more"] if len(problems) > _NAMED_PROBLEMS else []
    return (
        f"{path} cannot be captured exactly: {'; '.join([*problems[:_NAMED_PROBLEMS], *more])}. Its normaliser "
        "statistics and generators are kept, and the episode under way is not: reset it after a resume."
    )
