"""Copies a weight into one of another size."""

from __future__ import annotations

from typing import Any

from savegame.arrays import import_torch


def resized(saved: Any, live: Any, name: str, owner: Any, *, zero_new_inputs: bool) -> Any:
    """Return a copy of `live` with the overlap taken from `saved`. `owner` is the layer that calls it `name`."""
    nn = import_torch().nn
    result = live.detach().to("cpu", copy=True).contiguous()
    axis = _input_axis(name, owner) if zero_new_inputs and result.ndim > 1 else None
    if axis is not None and result.shape[axis] > saved.shape[axis]:
        result.narrow(axis, saved.shape[axis], result.shape[axis] - saved.shape[axis]).zero_()
    target = result
    if isinstance(owner, nn.RNNBase | nn.RNNCellBase) and name.partition("_")[2][:2] in ("ih", "hh"):
        gates = len(result) // owner.hidden_size  # they are stacked by rows, and each has its own overlap
        if len(saved) % gates == 0:
            target, saved = result.unflatten(0, (gates, -1)), saved.unflatten(0, (gates, -1))
    overlap = tuple(slice(min(sizes)) for sizes in zip(saved.shape, target.shape, strict=True))
    target[overlap] = saved[overlap]
    return result


def _input_axis(name: str, owner: Any) -> int | None:
    """Return the axis of a layer's weight that goes with its inputs, or None for any other tensor.

    Nothing else may be zeroed: a zero in a normaliser's variance would be divided by.
    """
    nn = import_torch().nn
    if "weight" not in name.split("_") or isinstance(owner, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
        return None
    return 0 if getattr(owner, "transposed", False) or type(owner).__name__ == "Conv1D" else 1
