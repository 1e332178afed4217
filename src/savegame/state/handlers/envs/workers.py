"""The envs in the worker processes of a vector env. Each worker runs the engine itself, through `state/remote.py`."""

from __future__ import annotations

import pickle
import weakref
from typing import Any

from savegame.errors import StateMismatchError
from savegame.format.manifest import Gap
from savegame.format.nodes import Node
from savegame.state.handlers.base import MISSING, Captured, Facet, Scope
from savegame.state.handlers.envs.pools import Failure, Pool
from savegame.state.lineage import is_a

_REMOTE = "savegame.state.remote"
# By vector env, the lasting state that each worker last gave. Old statistics are better than none if it dies.
_last_heard: weakref.WeakKeyDictionary[Any, dict[int, bytes]] = weakref.WeakKeyDictionary()


def has_pool(layer: Any) -> bool:
    return is_a(layer, "gymnasium.AsyncVectorEnv") or is_a(layer, "stable_baselines3.SubprocVecEnv")


class Workers(Facet):
    """Its state is a part for each worker. Their global generators are `info`: unused ones are seeded at random."""

    name = "workers"

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        pool, heard = Pool(self._layer), _last_heard.setdefault(self._layer, {})
        owner, gaps = path.rpartition(".")[0], []
        if scope.lasting:
            found = [pickle.loads(heard[index]) if index in heard else (None, None) for index in range(pool.size)]
        else:
            found, requests = [], [(f"{path}.{index}", scope.starts) for index in range(pool.size)]
            for index, reply in enumerate(pool.call(f"{_REMOTE}:capture_env", requests)):
                if isinstance(reply, Failure):
                    older = " (statistics from its workers may be those of an earlier save)" if heard else ""
                    gaps.append(Gap(owner, reply.why + older))
                    continue
                part, generators, its_gaps, heard[index] = reply
                found.append((part, generators))
                gaps += (Gap(owner, f"has a worker whose {gap}") for gap in its_gaps)
            gaps += (Gap(owner, doubt) for doubt in [pool.doubt()] if doubt)
        return Captured([part for part, _ in found], {"generators": [one for _, one in found]}, gaps=gaps)

    def live_state(self, obj: Any, path: str, planner: Any) -> Any:
        return MISSING

    def differences(self, obj: Any, node: Node, path: str, planner: Any) -> list[tuple[str, str]]:
        """Has each worker plan its restore, and keep the plan."""
        parts, owner, context = planner.now(node["v"]), path.rpartition(".")[0], planner.context
        patterns = {"skip": context.skip, "allow_new": context.allow_new, "held": context.held}
        requests = [(part, f"{path}.{index}", patterns) for index, part in enumerate(parts)]
        problems = []
        for index, reply in enumerate(Pool(self._layer).call(f"{_REMOTE}:plan_env", requests)):
            if not isinstance(reply, Failure):
                problems += [(where.replace(path, owner, 1), text) for where, text in reply.problems]
                context.findings.add(reply)
            elif parts[index] is not None:
                problems.append((owner, reply.why))
        return problems

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        for part, reply in zip(
            state, Pool(self._layer).call(f"{_REMOTE}:restore_env", info["generators"]), strict=True
        ):
            if isinstance(reply, Failure) and part is not None:
                raise StateMismatchError(f"{type(self._layer).__name__} {reply.why}.")
        return obj
