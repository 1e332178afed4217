"""Runs a function in each worker process of a vector env, with nothing added to the envs beforehand.

Both Gymnasium's and Stable-Baselines3's workers can set an attribute of their env and call it.
"""

from __future__ import annotations

import os
import pickle
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from savegame.children.inside import Failure
from savegame.state.kinds.envs import layers
from savegame.state.objects.frames import assign_local
from savegame.state.objects.lineage import is_a

_ATTRIBUTE = "_savegame_call"
_POLL_SECONDS = 0.5
_LOOP_STATE = ("autoreset", "observation")  # local variables of Gymnasium's worker


class Pool:
    def __init__(self, layer: Any) -> None:
        own = vars(layer)
        self._gymnasium = is_a(layer, "gymnasium.AsyncVectorEnv")
        self._commands = ("_setattr", "_call") if self._gymnasium else ("set_attr", "env_method")
        self._pipes = own["parent_pipes" if self._gymnasium else "remotes"]
        self._processes = own["processes"]
        self._worker = own.get("worker")
        self._closed = own.get("closed", False)
        self._busy = own["_state"].name != "DEFAULT" if self._gymnasium else own["waiting"]
        self.size = len(self._pipes)

    def obstacle(self) -> str | None:
        if self._closed:
            return "is closed"
        if self._busy:
            return "is waiting for its workers; save between steps, not between step_async() and step_wait()"
        if self._worker and not set(self._commands) <= set(getattr(self._worker, "__code__", _run.__code__).co_consts):
            return "has a custom worker that takes no calls"
        return None

    def doubt(self) -> str | None:
        return "has a custom worker, which may keep state of its own" if self._worker else None

    def call(self, function: str, arguments: Sequence[Any]) -> list[Any]:
        """Call `function(frame of the worker's loop, argument)` in each worker, and return each result or a Failure.

        `function` is a name, as `module:function`, which the workers look up. They run side by side.
        """
        if obstacle := self.obstacle():
            return [Failure(obstacle)] * self.size
        sent = [self._send(pipe, function, one) for pipe, one in zip(self._pipes, arguments, strict=True)]
        return [failure or self._receive(index) for index, failure in enumerate(sent)]

    def _send(self, pipe: Any, function: Any, argument: Any) -> Failure | None:
        # As bytes, because multiprocessing would move tensors to shared memory.
        request = pickle.dumps((function, argument), pickle.HIGHEST_PROTOCOL)
        with suppress(OSError):
            if pipe is not None and not pipe.poll():  # an idle worker has nothing to say
                pipe.send((self._commands[0], (_ATTRIBUTE, _run)))
                pipe.send((self._commands[1], (_ATTRIBUTE, (request,), {})))
                return None
        return Failure("has lost a worker")

    def _receive(self, index: int) -> Any:
        pipe, reply = self._pipes[index], None
        try:
            for _ in self._commands:
                while not pipe.poll(_POLL_SECONDS):
                    if _is_gone(self._processes[index]):  # a child of the worker keeps the pipe open
                        raise EOFError
                reply = pipe.recv()
                if self._gymnasium:
                    reply, succeeded = reply
                    if not succeeded:
                        raise EOFError
        except (EOFError, OSError):
            return Failure("has lost a worker")
        return pickle.loads(reply)  # type: ignore[arg-type]


def _is_gone(process: Any) -> bool:
    if process.is_alive():
        return False
    if os.name == "posix":  # `is_alive` is also false once the fork server has died
        with suppress(ProcessLookupError):
            os.kill(process.pid, 0)
            return False
    return True


def _run(request: bytes) -> bytes:
    """Answer a request, in the worker. Nothing is raised, since an exception would end the worker."""
    frame = sys._getframe(1)
    try:
        for layer in layers.chain(frame.f_locals["env"]).values():
            vars(layer).pop(_ATTRIBUTE, None)
        function, argument = pickle.loads(request)
        return pickle.dumps(pkgutil.resolve_name(function)(frame, argument), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        why = f"{type(error).__name__}: {error} ({os.path.basename(place.filename)}, line {place.lineno})"
        return pickle.dumps(Failure(f"had an error in a worker: {why}"))


def loop_state(frame: FrameType) -> dict[str, Any]:
    """Return the state of a worker's loop.

    Whether the next step is owed a reset is kept nowhere but in a local variable.
    """
    own = frame.f_locals
    return {name: own[name] for name in _LOOP_STATE if name in own} if "autoreset" in own else {}


def set_loop_state(frame: FrameType, state: dict[str, Any]) -> None:
    for name in state.keys() & _LOOP_STATE:
        assign_local(frame, name, state[name])
