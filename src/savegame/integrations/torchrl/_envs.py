"""TorchRL envs. Their own `state_dict` has the transforms' buffers and nothing of the simulator."""

from __future__ import annotations

import functools
import logging
import pickle
import sys
from typing import Any

import torch
from torchrl.envs import EnvBase, ObservationNorm, ParallelEnv, SerialEnv, Transform, TransformedEnv, VecNorm, VecNormV2

from savegame import Checkpoint, CheckpointNotFoundError, CorruptCheckpointError, UnsupportedValueError, inexact
from savegame.integrations import Capsule, GlobalRandom, all_but, gaps_in, how_saved, require
from savegame.integrations.torchrl._replay import FRAMEWORK
from savegame.integrations.torchrl._tensordicts import pack, unpack

log = logging.getLogger("savegame")


def env_item(env: Any, *, gets_closed: bool = False) -> dict[str, Any]:
    """Return the parts of an env by name. A batched env that `gets_closed` builds its envs anew at each use."""
    if how_saved(env) == "registered":
        return {"registered": env}
    if isinstance(env, TransformedEnv):
        base = env_item(env.base_env, gets_closed=gets_closed)
        return {"transform": _Modules(env.transform), **_hidden(env.transform), "base": base}
    if isinstance(env, SerialEnv | ParallelEnv) and gets_closed:
        return {}
    if isinstance(env, SerialEnv | ParallelEnv) and env.is_closed:
        env.start()
    if isinstance(env, SerialEnv):
        require(env, "_envs", framework=FRAMEWORK)
        return {str(index): env_item(inner) for index, inner in enumerate(env._envs)}
    if isinstance(env, ParallelEnv):
        return {"workers": _ParallelWorkers(env)}
    if (simulator := vars(env).get("_env")) is not None:
        is_known = how_saved(simulator) in ("env", "registered")
        return {"gymnasium": simulator} if is_known else _lost(env, f"a {type(simulator).__name__}")
    if type(env).state_dict is not EnvBase.state_dict:
        return {"module": _Modules(env)}
    return {"module": _Modules(env), **_hidden(env)}


def keep_normalisers(env: Any, checkpoint: Checkpoint) -> None:
    """Give a skipped env of another size the saved one's normalisers, where all its envs share their statistics."""
    if not isinstance(env, TransformedEnv):
        return
    try:
        if unpack(checkpoint.load("env.carrier.data")).batch_size == env.batch_size:
            return
        saved = unpack(checkpoint.load("env.simulator.transform.own"))
    except (CheckpointNotFoundError, CorruptCheckpointError):  # that may be why it is skipped
        return
    for name, module in env.transform.named_modules():
        prefix = f"{name}.".lstrip(".")
        own = {key.removeprefix(prefix): value for key, value in saved.items() if key.startswith(prefix)}
        if isinstance(module, VecNorm | VecNormV2 | ObservationNorm) and _fits(own, module.state_dict(keep_vars=True)):
            if isinstance(module, VecNorm):
                _add_statistics(module, own.get("_extra_state") or {})
            module.load_state_dict(own, strict=False)


def _fits(saved: Any, live: Any) -> bool:
    if isinstance(saved, dict) and isinstance(live, dict):
        return bool(saved) and all(_fits(saved[key], live[key]) for key in saved.keys() & live.keys())
    return not torch.is_tensor(live) or torch.nn.parameter.is_lazy(live) or live.shape == saved.shape


def _lost(owner: Any, obstacle: str) -> dict[str, Any]:
    log.warning(
        "%s cannot be saved in full, so a resumed run starts new episodes. Give it state_dict() and "
        "load_state_dict(), or use savegame.register(). The obstacle is %s.",
        *(type(owner).__name__, obstacle),
    )
    return {"simulator": inexact({})}


def _hidden(root: Any) -> dict[str, Any]:
    """Return items for the state in plain attributes of the module and of those below it."""
    found: dict[str, Any] = {}
    for name, module in root.named_modules():
        if isinstance(module, EnvBase | Transform) and not _overrides_state_dict(module):
            item = all_but(module, where=_is_tensor_or_generator if _is_stock(type(module)) else _is_users_state)
            if obstacles := gaps_in(item, "self"):
                found.update(_lost(module, obstacles[0].partition(". ")[0]))
            else:
                found[f"attributes_{name}".rstrip("_")] = item
    return found


def _is_stock(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("torchrl", "tensordict", "torch")


def _overrides_state_dict(module: Any) -> bool:
    return type(module).state_dict not in (torch.nn.Module.state_dict, EnvBase.state_dict, TransformedEnv.state_dict)


def _is_tensor_or_generator(name: str, value: Any) -> bool:
    return torch.is_tensor(value) or how_saved(value) == "generator"


def _is_users_state(name: str, value: Any) -> bool:
    if name in _inherited():
        return False
    is_data = _is_tensor_or_generator(name, value) or type(value).__name__ == "TensorDict"
    return is_data or not _is_stock(type(value))


@functools.cache
def _inherited() -> frozenset[str]:
    """Return the attributes that every env and transform has."""
    bare = type("Bare", (EnvBase,), dict.fromkeys(("_reset", "_step", "_set_seed")))()
    return frozenset({*vars(bare), *vars(Transform()), "_collector"})


class _Modules:
    """A module's `state_dict`, plus what that misses: unsaved buffers, and children that override `state_dict`."""

    def __init__(self, root: Any) -> None:
        self._root = root

    def _buffers(self) -> dict[str, Any]:
        return {name: buffer for name, buffer in self._root.named_buffers() if not torch.nn.parameter.is_lazy(buffer)}

    def _overriding(self) -> dict[str, Any]:
        return {name: child for name, child in self._root.named_modules() if name and _overrides_state_dict(child)}

    def state_dict(self) -> Any:
        if _overrides_state_dict(self._root):
            own = self._root.state_dict()
        else:  # without keep_vars, a buffer that is not yet built is an error
            found = self._root.state_dict(keep_vars=True).items()
            built = ((name, value) for name, value in found if not torch.nn.parameter.is_lazy(value))
            own = {name: value.detach() if torch.is_tensor(value) else value for name, value in built}
        children = {name: child.state_dict() for name, child in self._overriding().items()}
        return pack({"own": own, "buffers": self._buffers(), "children": children})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = unpack(state)
        for name, saved in state["buffers"].items():
            path, _, key = name.rpartition(".")
            buffers = self._root.get_submodule(path)._buffers
            live = buffers.get(key)
            if live is None or torch.nn.parameter.is_lazy(live) or live.shape != saved.shape or live.is_inference():
                buffers[key] = saved
            else:
                live.copy_(saved)
        for name, module in self._root.named_modules():
            if isinstance(module, VecNorm):
                _add_statistics(module, state["own"].get(f"{name}._extra_state".lstrip(".")) or {})
        if _overrides_state_dict(self._root):
            self._root.load_state_dict(state["own"])
        else:
            self._root.load_state_dict(state["own"], strict=False)
        for name, child in self._overriding().items():
            child.load_state_dict(state["children"][name])


def _add_statistics(normalizer: Any, saved: dict[str, Any]) -> None:
    """Add the statistics that a VecNorm lacks, as the reward's before its first step. It loads only those it has."""
    require(normalizer, "_td", "SEP", framework=FRAMEWORK)
    for name, value in saved.items() if normalizer._td is not None else ():
        if (key := tuple(name.split(normalizer.SEP))) not in normalizer._td.keys(True):
            with normalizer._td.unlock_():
                normalizer._td.set(key, value)


class _ParallelWorkers:
    """The envs of a ParallelEnv. Each worker looks up any attribute of its env that it is sent, and calls it."""

    def __init__(self, env: Any) -> None:
        require(env, "parent_channels", framework=FRAMEWORK)
        self._env = env

    def _call(self, requests: list[Any]) -> list[Any]:
        channels = self._env.parent_channels
        for channel, request in zip(channels, requests, strict=True):
            channel.send(("__setattr__", (("_savegame_call", _in_worker), {})))
            # As bytes, because multiprocessing would move tensors to shared memory.
            channel.send(("_savegame_call", ((pickle.dumps(request),), {})))
        replies = [pickle.loads([channel.recv(), channel.recv()][1][1]) for channel in channels]
        if failure := next((reply for reply in replies if isinstance(reply, str)), None):
            raise UnsupportedValueError(f"A ParallelEnv worker could not save or restore its env. {failure}")
        return replies

    def state_dict(self) -> dict[str, Any]:
        replies = self._call([None] * self._env.num_workers)
        lost = {} if all(reply["exact"] for reply in replies) else {"simulator": inexact({})}
        return {"each": replies, **lost}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["each"]) != self._env.num_workers:
            raise ValueError(f"saved with {len(state['each'])} workers, live {self._env.num_workers}")
        self._call(state["each"])


_parts_in_worker: dict[str, Any] = {}
_capsule = Capsule("worker")


def _in_worker(request: bytes) -> bytes:
    """Restore the state in `request`, or return the present one. An exception would end the worker."""
    try:
        env, state = sys._getframe(1).f_locals["env"], pickle.loads(request)
        vars(env).pop("_savegame_call", None)
        if not _parts_in_worker:
            _parts_in_worker.update(env=env_item(env), generators=GlobalRandom())
        if state is None:
            part, gaps = _capsule.take(_parts_in_worker)
            return pickle.dumps({"parts": part, "exact": not gaps})
        _capsule.put(_parts_in_worker, unpack(state["parts"]))
        return pickle.dumps({})
    except Exception as error:
        return pickle.dumps(f"{type(error).__name__}: {error}")
