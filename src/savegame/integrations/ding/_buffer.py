"""A `DequeBuffer` as an item."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import treetensor.torch as ttorch
from ding.data.buffer import BufferedData
from ding.data.buffer.middleware import PriorityExperienceReplay
from treevalue import TreeValue, jsonify

from savegame import StateMismatchError
from savegame.integrations import require

_TREE = "tree tensor"
_PRIORITY = ("max_priority", "IS_weight_power_factor", "pivot")


class BufferItem:
    """The rows of a buffer, oldest first, and their priorities."""

    checks_its_settings = True

    def __init__(self, buffer: Any) -> None:
        require(buffer, "storage", "meta_index", "indices", "_middleware", framework="DI-engine")
        self._buffer = buffer
        self._priorities = [layer for layer in buffer._middleware if isinstance(layer, PriorityExperienceReplay)]
        for priorities in self._priorities:
            require(priorities, *_PRIORITY, "buffer_idx", "sum_tree.value", framework="DI-engine")

    def state_dict(self) -> dict[str, Any]:
        rows = list(self._buffer.storage)
        return {
            "data": [_plain(row.data) for row in rows],
            "meta": [row.meta for row in rows],
            "index": _packed([row.index for row in rows]),
            "priorities": list(map(_priority_state, self._priorities)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["priorities"]) != len(self._priorities):
            raise StateMismatchError(
                'The buffer has gained or lost prioritized replay. skip=["buffer"] starts it empty.'
            )
        columns = map(_live, state["data"]), _unpacked(state["index"]), state["meta"]
        rows = [BufferedData(*row) for row in zip(*columns, strict=True)]
        buffer = self._buffer
        buffer.storage.clear()
        buffer.indices.clear()
        buffer.meta_index = {}  # built again on first use
        oldest = state.get("oldest", 0)  # older checkpoints have the rows as a ring
        for row in rows[oldest:] + rows[:oldest]:
            buffer.storage.append(row)
            buffer.indices.append(row.index)
        for priorities, saved in zip(self._priorities, state["priorities"], strict=True):
            _load_priorities(priorities, saved)


def _trees(priorities: Any) -> dict[str, Any]:
    return {name: getattr(priorities, name).value for name in ("sum_tree", "min_tree") if hasattr(priorities, name)}


def _priority_state(priorities: Any) -> dict[str, Any]:
    return {
        **{name: getattr(priorities, name) for name in _PRIORITY},
        **_trees(priorities),
        "size": priorities.buffer_size,
        "slots": np.array(list(priorities.buffer_idx), np.int64),
        "index": _packed(list(priorities.buffer_idx.values())),
    }


def _load_priorities(priorities: Any, saved: dict[str, Any]) -> None:
    if saved["size"] != priorities.buffer_size:
        raise StateMismatchError(
            f"The prioritized buffer was saved with size {saved['size']}, and now has {priorities.buffer_size}. "
            'skip=["buffer"] starts it empty.'
        )
    for name in _PRIORITY:
        setattr(priorities, name, saved[name])
    for name, values in _trees(priorities).items():
        values[:] = saved[name]
    priorities.buffer_idx = dict(zip(saved["slots"].tolist(), _unpacked(saved["index"]), strict=True))


def _packed(names: list[str]) -> Any:
    """Return the names as one array, which is cheaper to save than a list of strings."""
    return np.array(names, "S32" if all(len(name) <= 32 for name in names) else "S")


def _unpacked(names: Any) -> list[str]:
    return [name.decode() for name in names.tolist()]


def _plain(data: Any) -> Any:
    """Return a row, which is a transition or a list of them, with plain dicts for its tree tensors."""
    if isinstance(data, TreeValue):
        return {_TREE: jsonify(data)}
    return [_plain(inner) for inner in data] if type(data) is list else data


def _live(data: Any) -> Any:
    """Undo `_plain`."""
    if type(data) is dict:
        inner = {key: _live(value) for key, value in data.items()}
        return ttorch.Tensor(inner[_TREE]) if _TREE in inner else inner
    if type(data) is list:
        return [_live(inner) for inner in data]
    # Rows come back as views of one column, which a deepcopy or a pickle of a row would take whole.
    return data.clone() if torch.is_tensor(data) else data
