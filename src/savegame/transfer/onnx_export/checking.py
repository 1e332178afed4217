"""Compares an exported model with the module that it came from."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from savegame.arrays import import_torch
from savegame.errors import SavegameError
from savegame.transfer.onnx_export import batches
from savegame.transfer.onnx_export.interface import Interface

BATCH_SIZES = (1, 3)
_STEPS, _RECURRENT_STEPS = 4, 20
_SMALLEST_SCALE = 0.1
_MASKED_FROM = 1e6  # a masked logit says nothing of how large the others are


class Mismatch(SavegameError):
    """The exported model does not compute what the module does."""


@dataclass
class Case:
    """Inputs, and the outputs that the module gives for them."""

    label: str
    inputs: list[Any]
    expected: list[Any]


def check_repeatable(interface: Interface, unchecked: Collection[str]) -> None:
    """Raise if two calls give other outputs. An export would freeze hidden state, and cannot be compared if random."""
    torch, inputs = import_torch(), [port.example for port in interface.inputs]
    before = torch.get_rng_state()
    first, second = interface.run(inputs), interface.run(inputs)
    changed = [
        port.name
        for port, once, again in zip(interface.outputs, first, second, strict=True)
        if port.name not in unchecked and not np.array_equal(_as_numpy(once), _as_numpy(again), equal_nan=True)
    ]
    if changed and torch.equal(before, torch.get_rng_state()):
        raise ValueError(
            f"the module keeps state between calls: {', '.join(changed)} changed for the same inputs. Take the state "
            "as an argument of forward(), return the next one, and name it with recurrent=."
        )
    if changed:
        raise ValueError(
            f"the module draws random numbers, so {', '.join(changed)} cannot be checked. Export its deterministic "
            f"action, or pass unchecked={changed}."
        )


def cases_for(interface: Interface) -> Iterator[Case]:
    """Yield the example, then varied inputs at each batch size, with recurrent state carried from step to step."""
    generator = import_torch().Generator().manual_seed(0)
    examples = [port.example for port in interface.inputs]
    yield Case("the example", examples, interface.run(examples))
    for size in BATCH_SIZES:
        state = {index: batches.at_size(interface.inputs[index], size) for index in interface.carried}
        for step in range(_RECURRENT_STEPS if state else _STEPS):
            case = _varied_case(interface, size, state, generator)
            if state:
                case.label += f", step {step + 1}"
            state = {index: case.expected[other] for index, other in interface.carried.items()}
            yield case


def _varied_case(interface: Interface, size: int, state: dict[int, Any], generator: Any) -> Case:
    """Return a case far from the example, or one near it if the module cannot take that."""
    for gently in (False, True):
        inputs = [batches.varied(port, size, generator, gently=gently) for port in interface.inputs]
        inputs = [state.get(index, tensor) for index, tensor in enumerate(inputs)]
        with suppress(ValueError, IndexError, RuntimeError, AssertionError):  # outside what the module accepts
            expected = interface.run(inputs)
            if not any(output.isnan().any() for output in expected):  # NaN would agree with anything
                return Case(f"batch size {size}", inputs, expected)
    raise ValueError(
        "the module fails or gives NaN on inputs near the example, so an export cannot be checked. Are its weights "
        "finite? Pass real observations as example_inputs."
    )


def compare(
    model: bytes, interface: Interface, cases: Sequence[Case], tolerance: float, unchecked: Collection[str]
) -> None:
    """Raise Mismatch, with the largest difference, unless onnxruntime gives every expected output."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # a save must not make the process call home
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    used = {found.name for found in session.get_inputs()}
    worst: list[tuple[float, str]] = []
    for case in cases:
        inputs = zip(interface.inputs, case.inputs, strict=True)
        feed = {port.name: tensor.numpy() for port, tensor in inputs if port.name in used}
        try:
            results = session.run([port.name for port in interface.outputs], feed)
        except Exception as error:
            raise Mismatch(f"onnxruntime cannot run it ({case.label}): {error}") from error
        for index, (port, result) in enumerate(zip(interface.outputs, results, strict=True)):
            expected = _as_numpy(case.expected[index])
            if result.shape != expected.shape:
                raise Mismatch(f"{port.name} has the shape {result.shape}, not {expected.shape} ({case.label})")
            if port.name in unchecked:
                continue
            if not case.expected[index].is_floating_point():
                largest, allowed = _distance(result, expected), 0.0
            else:
                sizes = np.abs(expected)
                allowed = tolerance * sizes.max(initial=_SMALLEST_SCALE, where=sizes < _MASKED_FROM)
                close = np.isclose(result, expected, rtol=tolerance, atol=0) & (sizes >= _MASKED_FROM)
                largest = _distance(result[~close], expected[~close])
                if largest > allowed:
                    allowed += _rounding(interface, case, index)
            if largest > allowed:
                worst.append((largest, f"in {port.name} ({case.label}), where {allowed:.3g} is allowed"))
    if worst:
        raise Mismatch("the largest difference is {:.6g}, {}".format(*max(worst)))


def _as_numpy(tensor: Any) -> np.ndarray:
    found: np.ndarray = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    return found


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    """Return the largest difference between two arrays. NaN equals NaN, and is infinitely far from all else."""
    differs = (one != other) & ~(np.isnan(one) & np.isnan(other))
    gaps = np.abs(one[differs].astype(np.float64) - other[differs])
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))


def _rounding(interface: Interface, case: Case, index: int) -> float:
    """Measure how far the module's own output moves when its inputs change in the last bit.

    Two right implementations differ by that much, and behind a normaliser with a tiny variance it is a lot.
    """
    torch, moves = import_torch(), []
    for direction in (1, -1):
        nudged = [t * (1 + direction * torch.finfo(t.dtype).eps) if t.is_floating_point() else t for t in case.inputs]
        moves.append(_distance(_as_numpy(interface.run(nudged)[index]), _as_numpy(case.expected[index])))
    return 8 * min(moves) if np.isfinite(min(moves)) else 0.0  # the smaller: a jump on one side is no rounding
