"""Captures and restores a whole env, workers included: all of it, or else only what outlasts an episode."""

from __future__ import annotations

import base64
import pickle
import weakref
import zlib
from collections.abc import Collection
from types import FrameType
from typing import Any

import numpy as np

from savegame.errors import StateMismatchError
from savegame.state.envs import workers
from savegame.state.envs.put import Putter
from savegame.state.envs.take import Snapshot, Taker
from savegame.state.global_random import GlobalRandom

_LOOP = "$loop"
# By vector env, the lasting state that each worker last gave. Old statistics are better than none if it dies.
_last_heard: weakref.WeakKeyDictionary[Any, dict[int, bytes]] = weakref.WeakKeyDictionary()


class _Capture:
    def __init__(self) -> None:
        self._whole: dict[int, list[Snapshot]] = {}

    def whole(self, env: Any, extra: dict[str, Any]) -> Snapshot:
        return Taker(self._ask).take(env, extra)

    def lasting(self, env: Any) -> Snapshot:
        return Taker(self._recall, lasting=True).take(env, {})

    def _ask(self, layer: Any) -> list[Snapshot]:
        if id(layer) not in self._whole:
            pool, heard = workers.Pool(layer), _last_heard.setdefault(layer, {})
            snapshots = self._whole[id(layer)] = []
            for index, reply in enumerate(pool.call(_capture_in_worker, [None] * pool.size)):
                if isinstance(reply, workers.Failure):
                    older = " (statistics from its workers may be those of an earlier save)" if heard else ""
                    snapshots.append(Snapshot(problems=[reply.why + older]))
                else:
                    whole, heard[index] = reply
                    whole.problems = [f"has a worker whose {problem}" for problem in whole.problems]
                    whole.problems += filter(None, [pool.doubt()])
                    snapshots.append(whole)
        return self._whole[id(layer)]

    def _recall(self, layer: Any) -> list[Snapshot]:
        count, heard = len(self._ask(layer)), _last_heard[layer]
        return [pickle.loads(heard[index]) if index in heard else Snapshot() for index in range(count)]


def capture(env: Any) -> Snapshot:
    attempt = _Capture()
    whole = attempt.whole(env, {})
    if not whole.problems:
        return whole
    lasting = attempt.lasting(env)
    return Snapshot(lasting.state, lasting.notes, list(dict.fromkeys(whole.problems)))


def restore(env: Any, snapshot: Snapshot, foreign: Collection[int] = ()) -> None:
    Putter(snapshot, _restore_workers, foreign).put(env)


def layouts(notes: dict[str, Any]) -> dict[str, str]:
    """The description of each chain of layers, by path."""
    found = dict(notes.get("layout", {}))
    for path, listed in notes.get("workers", {}).items():
        for index, inner in enumerate(listed):
            found.update((f"{path}.{index}.{key}".rstrip("."), text) for key, text in layouts(inner).items())
    return found


def _restore_workers(layer: Any, snapshots: list[Snapshot]) -> None:
    for reply in workers.Pool(layer).call(_restore_in_worker, snapshots):
        if isinstance(reply, workers.Failure) and any(one.state for one in snapshots):
            raise StateMismatchError(f"{type(layer).__name__} {reply.why}.")


def _capture_in_worker(frame: FrameType, _: None) -> tuple[Snapshot, bytes]:
    env, attempt = frame.f_locals["env"], _Capture()
    whole, lasting = attempt.whole(env, {_LOOP: workers.loop_state(frame)}), attempt.lasting(env)
    # An env may draw on its process's global generators. They are notes because unused ones are seeded at random.
    whole.notes["generators"] = lasting.notes["generators"] = _as_json(GlobalRandom().state_dict())
    return whole, pickle.dumps(lasting)


def _restore_in_worker(frame: FrameType, snapshot: Snapshot) -> None:
    if snapshot.state:
        env = frame.f_locals["env"]
        extra = Putter(snapshot, _restore_workers).put(env, [_LOOP])
        if loop := extra.get(_LOOP):
            workers.set_loop_state(frame, loop)
        GlobalRandom().load_state_dict(_from_json(snapshot.notes["generators"]))


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"$": value.dtype.str, "bytes": base64.b64encode(zlib.compress(value.tobytes(), 1)).decode()}
    if isinstance(value, dict):
        return {key: _as_json(inner) for key, inner in value.items()}
    return [_as_json(inner) for inner in value] if isinstance(value, list) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, dict) and "$" in value:
        packed = base64.b64decode(value["bytes"])
        return np.frombuffer(bytearray(zlib.decompressobj().decompress(packed, 1 << 20)), value["$"])
    if isinstance(value, dict):
        return {key: _from_json(inner) for key, inner in value.items()}
    return [_from_json(inner) for inner in value] if isinstance(value, list) else value
