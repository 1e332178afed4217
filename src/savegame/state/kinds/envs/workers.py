"""The envs in the worker processes of a vector env. Each worker runs the engine itself, through `state/remote.py`.

A *facet* is one side of a live object, saved on its own (`state/kinds/base.py`).
"""

from __future__ import annotations

import pickle
import weakref
from dataclasses import replace
from typing import Any

from savegame.children.inside import Failure
from savegame.errors import StateMismatchError
from savegame.format.manifest import Gap
from savegame.state.findings import Findings
from savegame.state.kinds.base import MISSING, Captured, Facet, Saved, Scope
from savegame.state.kinds.envs.pools import Pool
from savegame.state.objects.lineage import is_a

ENV = "env"  # the name of the item that a worker saves its env as
_REMOTE = "savegame.state.remote"
# By vector env, the lasting state that each worker last gave. Old statistics are better than none if it dies.
_last_heard: weakref.WeakKeyDictionary[Any, dict[int, bytes]] = weakref.WeakKeyDictionary()


def has_pool(layer: Any) -> bool:
    return is_a(layer, "gymnasium.AsyncVectorEnv") or is_a(layer, "stable_baselines3.SubprocVecEnv")


class Workers(Facet):
    """Its state is a part for each worker. Their global generators are `info`: unused ones are seeded at random."""

    name = "workers"
    reads_first = True

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._omitted: list[Gap] = []

    def capture(self, obj: Any, scope: Scope) -> Captured:
        pool, heard = Pool(self._layer), _last_heard.setdefault(self._layer, {})
        gaps = []
        if scope.lasting:
            found = [pickle.loads(heard[index]) if index in heard else (None, None) for index in range(pool.size)]
        else:
            found, requests = [], [(scope.starts, scope.budget and scope.budget.seconds)] * pool.size
            for index, reply in enumerate(pool.call(f"{_REMOTE}:capture_env", requests)):
                if isinstance(reply, Failure):
                    older = " (statistics from its workers may be those of an earlier save)" if heard else ""
                    gaps.append(Gap("", reply.why + older))
                    continue
                part, generators, its_gaps, heard[index] = reply
                found.append((part, generators))
                gaps += (type(gap)("", f"has a worker whose {gap}") for gap in its_gaps)
            gaps += (Gap("", doubt) for doubt in [pool.doubt()] if doubt)
        return Captured([part for part, _ in found], {"generators": [one for _, one in found]}, gaps=gaps)

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        """Have each worker plan its restore and keep the plan. Return what they found."""
        parts, path, found = saved.state, saved.path, Findings()
        owner = path.rpartition(".")[0]
        requests = [(part, replace(saved.rules, alias=(ENV, f"{path}.{index}"))) for index, part in enumerate(parts)]
        for index, reply in enumerate(Pool(self._layer).call(f"{_REMOTE}:plan_env", requests)):
            if not isinstance(reply, Failure):
                moved = reply.moved(ENV, f"{path}.{index}")
                moved.problems = reply.moved(ENV, f"{owner}.{index}").problems
                found.add(moved)
            elif parts[index] is not None:
                found.problems.append((owner, reply.why))
        return found

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        replies = Pool(self._layer).call(f"{_REMOTE}:restore_env", info["generators"])
        for index, (part, reply) in enumerate(zip(state, replies, strict=True)):
            if isinstance(reply, Failure) and part is not None:
                raise StateMismatchError(f"{type(self._layer).__name__} {reply.why}.")
            if not isinstance(reply, Failure):
                self._omitted += (replace(gap, path=f"{index}.{gap.path.removeprefix(f'{ENV}.')}") for gap in reply)
        return obj

    def omissions(self, obj: Any) -> list[Gap]:
        return self._omitted
