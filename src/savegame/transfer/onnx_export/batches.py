"""Finds which axis of each tensor is the batch, and makes inputs of other batch sizes.

A `Port` is one input or output tensor of the exported model, with an example of it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from savegame.arrays import import_torch
from savegame.transfer.onnx_export.interface import Interface, Port

_PROBES = (2, 5)
_MOST_GUESSES = 64


def at_size(port: Port, size: int) -> Any:
    """Return a batch of this size, made of the example's rows, repeated as needed."""
    if port.batch_axis is None:
        return port.example.clone()
    rows = import_torch().arange(size) % port.example.shape[port.batch_axis]
    return port.example.index_select(port.batch_axis, rows)


def _guesses(inputs: list[Port], given: Mapping[str, int | None]) -> Iterator[tuple[int | None, ...]]:
    """Yield guesses at each input's batch axis, the likeliest first.

    An LSTM's state has its batch in the second axis, and at size 1 any axis could be it.
    """
    stated = [port.example.shape[axis] for port in inputs if (axis := given.get(port.name)) is not None]
    first = next((port.example.shape for port in inputs if port.name not in given and port.example.ndim), (0,))
    for size in dict.fromkeys(stated[:1] or first[:2]):
        choices: list[list[int | None]] = []
        for port in inputs:
            fitting: list[int | None] = [axis for axis, length in enumerate(port.example.shape[:2]) if length == size]
            choices.append([given[port.name]] if port.name in given else fitting or [None])
        yield from itertools.islice(itertools.product(*choices), _MOST_GUESSES)


def find_axes(interface: Interface, given: Mapping[str, int | None]) -> list[int | None]:
    """Set the inputs' batch axes to the first guess that the module can run with, and return its outputs' axes."""
    failure: Exception | None = None
    for guess in _guesses(interface.inputs, given):
        for port, axis in zip(interface.inputs, guess, strict=True):
            port.batch_axis = axis
        try:
            results = [interface.run([at_size(port, size) for port in interface.inputs]) for size in _PROBES]
            return [_changing_axis(small.shape, large.shape) for small, large in zip(*results, strict=True)]
        except Exception as error:
            failure = failure or error
    raise ValueError(
        f"the module fails at another batch size: {failure} Give each example input a batch dimension. Where the "
        "batch is elsewhere or an input has none, say so: batch_axes={name: axis or None}."
    ) from failure


def _changing_axis(one: Any, other: Any) -> int | None:
    """Return the axis in which an output's shapes at the two probed batch sizes differ, if there is one."""
    changes = [(axis, sizes) for axis, sizes in enumerate(zip(one, other, strict=True)) if sizes[0] != sizes[1]]
    if len(changes) > 1 or (changes and changes[0][1] != _PROBES):
        raise ValueError(f"an output has the shapes {tuple(one)} and {tuple(other)} at the batch sizes {_PROBES}.")
    return changes[0][0] if changes else None


def varied(port: Port, size: int, generator: Any, *, gently: bool) -> Any:
    """Return a batch that differs from the example in every element. `gently` keeps signs and the range of integers."""
    torch, base = import_torch(), at_size(port, size)
    if not base.numel():
        return base
    if base.is_floating_point():
        if gently:
            factor, shift = torch.rand((2, *base.shape), generator=generator)
            return (base * (0.5 + factor / 2) + (base == 0) * shift / 10).to(base.dtype)
        spread = base.double().nan_to_num(0, 0, 0).std(unbiased=False).clamp(min=1)
        return (base + spread * torch.randn(base.shape, generator=generator)).to(base.dtype)
    low, high = int(port.example.min()), int(port.example.max())
    if not gently:
        low, high = (0, 255) if base.dtype == torch.uint8 else (min(low, 0), max(high, 1))
    return torch.randint(low, high + 1, base.shape, generator=generator).to(base.dtype)
