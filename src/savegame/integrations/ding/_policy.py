"""All that a policy learns. `learn_mode.state_dict()` is only part of that."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ding.model.wrapper.model_wrappers import IModelWrapper

from savegame import Checkpoint
from savegame.integrations import how_saved

_PLAIN = (type(None), bool, int, float, np.generic)
_HOLDERS = ("RunningMeanStd", "BaseNoise", "IModelWrapper")  # small objects whose attributes are state
_REST = "learn_mode"


@dataclass(frozen=True)
class _StateOf:
    """Stands for an object's state in a `state_dict()`."""

    owner: Any


class PolicyItems:
    """The items of a policy. Each network and optimizer is one, so that it is checked for fit and for NaN."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        stateful = _stateful_attributes(policy)
        layout = _layout(policy, list(stateful.values()))
        self._keys = list(layout)
        self._named = {key: value.owner for key, value in layout.items() if isinstance(value, _StateOf)}
        self.learned: dict[str, Any] = dict(self._named)  # what DI-engine's files hold
        if len(self._named) < len(layout):
            self.learned[_REST] = self
        named = set(map(id, self._named.values()))
        others = {f"policy_{name}": value for name, value in stateful.items() if id(value) not in named}
        self.all = {**others, **self.learned}
        self.all["policy_attributes"] = LearnedAttributes(policy)

    def state_dict(self) -> dict[str, Any]:
        """Return the entries of `learn_mode.state_dict()` that no item of its own holds."""
        return {key: value for key, value in self._policy.learn_mode.state_dict().items() if key not in self._named}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        mode = self._policy.learn_mode
        mode.load_state_dict({**mode.state_dict(), **state})

    def file(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return what `learn_mode.state_dict()` was at that checkpoint."""
        rest = checkpoint.load(_REST) if _REST in self.learned else {}
        return {key: checkpoint.load(key) if key in self._named else rest[key] for key in self._keys}


def reward_model_item(model: Any) -> dict[str, Any]:
    return {**_stateful_attributes(model), "attributes": LearnedAttributes(model)}


def _stateful_attributes(holder: Any) -> dict[str, Any]:
    """Return each network, optimizer and scheduler once, without DI-engine's wrappers."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in vars(holder).items():
        *_, inner = _chain(value)
        if how_saved(inner) in ("module", "optimizer", "state_dict"):
            found.setdefault(id(inner), (name.lstrip("_"), inner))
    return dict(found.values())


def _chain(value: Any) -> Iterator[Any]:
    while isinstance(value, IModelWrapper):
        yield value
        value = value._model
    yield value


def _layout(policy: Any, stateful: list[Any]) -> dict[str, Any]:
    """Return `learn_mode.state_dict()` with a `_StateOf` for each object's state. Equal states would not tell whose."""
    with ExitStack() as stack:
        for owner in stateful:
            if "state_dict" not in vars(owner):
                vars(owner)["state_dict"] = _stand_in(owner)
                stack.callback(vars(owner).pop, "state_dict")
        try:
            return dict(policy.learn_mode.state_dict())
        except (TypeError, AttributeError):  # it looks into those states, so it is stored as it comes
            pass
    return dict(policy.learn_mode.state_dict())


def _stand_in(owner: Any) -> Any:
    real = owner.state_dict
    return lambda *args, **kwargs: real(*args, **kwargs) if args or kwargs else _StateOf(owner)  # a parent passes some


class LearnedAttributes:
    """Tensors, normalisers and counters, also inside model wrappers: an entropy weight, a target's update count.

    A number is saved only once training has changed it, so one that comes from the configuration follows that.
    """

    def __init__(self, root: Any) -> None:
        self._root = root
        self._at_start = {path: value for path, _, _, value in self._walk(root, "") if isinstance(value, _PLAIN)}

    def _walk(self, holder: Any, prefix: str) -> Iterator[tuple[str, Any, str, Any]]:
        for name, value in vars(holder).items():
            if any(base.__name__ in _HOLDERS for base in type(value).__mro__):
                yield from self._walk(value, f"{prefix}{name}.")
            elif _is_data(value):
                yield prefix + name, holder, name, value

    def state_dict(self) -> dict[str, Any]:
        return {
            path: value.detach() if torch.is_tensor(value) else value
            for path, _, _, value in self._walk(self._root, "")
            if not (isinstance(value, _PLAIN) and path in self._at_start and _same(value, self._at_start[path]))
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for path, value in state.items():
            *owners, name = path.split(".")
            holder = self._root
            for owner in owners:
                holder = vars(holder)[owner]
            live = vars(holder).get(name)
            if torch.is_tensor(live) and live.requires_grad and live.is_leaf:  # an optimizer holds it
                live.detach().copy_(value)
            else:
                setattr(holder, name, value)


def _same(value: Any, first: Any) -> bool:
    return type(value) is type(first) and bool(value == first)


def _is_data(value: Any) -> bool:
    """Return True for a number, and for a container of arrays such as recurrent state. Others are configuration."""
    if isinstance(value, _PLAIN):
        return True
    leaves = list(_leaves(value))
    arrays = [leaf for leaf in leaves if type(leaf) in (np.ndarray, torch.Tensor, torch.nn.Parameter)]
    return bool(arrays) and len(arrays) + sum(isinstance(leaf, _PLAIN) for leaf in leaves) == len(leaves)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (dict, list, tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    else:
        yield value
