"""A module's nested inputs and outputs as the flat, named lists of tensors that ONNX has."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from savegame.arrays import import_torch, is_tensor
from savegame.errors import SavegameError

KeyPath = tuple[str | int, ...]
_CONSTANTS = (type(None), bool, int, float, str)


@dataclass
class Port:
    """One input or output tensor of the exported model."""

    name: str
    example: Any
    batch_axis: int | None = None

    def describe(self) -> dict[str, Any]:
        shape = ["batch" if axis == self.batch_axis else size for axis, size in enumerate(self.example.shape)]
        return {"name": self.name, "shape": shape, "dtype": str(self.example.dtype).removeprefix("torch.")}


def _is_tensordict(value: Any) -> bool:
    return isinstance(value, Mapping) and hasattr(value, "batch_size")


def leaves(value: Any, place: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the tensors and arrays in `value` in order, each with its place: the keys that lead to it."""
    if is_tensor(value) or isinstance(value, np.ndarray):
        yield place, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from leaves(inner, (*place, str(key)))
    elif isinstance(value, tuple | list):
        for key, inner in zip(getattr(value, "_fields", itertools.count()), value, strict=False):
            yield from leaves(inner, (*place, key))
    elif not isinstance(value, _CONSTANTS):
        raise TypeError(
            f"ONNX takes and gives only tensors, and not a {type(value).__name__}. Wrap the module in one whose "
            "forward() takes tensors and returns, say, the mean action."
        )


def _refill(value: Any, tensors: Iterator[Any]) -> Any:
    """Rebuild `value` with the next of `tensors` in the place of each of its own."""
    if is_tensor(value) or isinstance(value, np.ndarray):
        return next(tensors)
    if isinstance(value, Mapping):
        filled = {key: _refill(inner, tensors) for key, inner in value.items()}
        if _is_tensordict(value):
            cls: Any = type(value)
            batched = getattr(value, "ndim", 0) and filled
            return cls(filled, batch_size=[next(iter(filled.values())).shape[0]] if batched else [])
        return filled
    if isinstance(value, tuple | list):
        inner = [_refill(element, tensors) for element in value]
        return type(value)(*inner) if hasattr(value, "_fields") else type(value)(inner)
    return value


def _arguments(module: Any, example: Any) -> tuple[dict[str, Any], bool]:
    """Return forward's arguments by name, and whether they must be passed by keyword."""
    try:
        signature = inspect.signature(module.forward)
    except (TypeError, ValueError):  # TorchScript
        signature = inspect.signature(lambda *input: None)

    def accepts(*args: Any, **kwargs: Any) -> bool:
        with suppress(TypeError):
            signature.bind(*args, **kwargs)
            return True
        return False

    names = [name for name, found in signature.parameters.items() if found.kind <= found.POSITIONAL_OR_KEYWORD]
    if isinstance(example, Mapping) and not _is_tensordict(example) and all(type(key) is str for key in example):
        if (not accepts(example) or (len(example) > 1 and set(example) <= set(names))) and accepts(**example):
            return dict(example), True
    args = example if type(example) is tuple and (accepts(*example) or not accepts(example)) else (example,)
    others = ["input"] if len(args) == 1 else [f"input_{index}" for index in range(len(names), len(args))]
    return dict(zip([*names, *others], args, strict=False)), False


def _names(places: list[KeyPath]) -> list[str]:
    """Name the tensors at these places. A dict's keys do so by themselves, unless that would make two names alike."""
    full = ["_".join(map(str, place)) for place in places]
    short = ["_".join(map(str, place[1:])) if isinstance((*place, 0)[1], str) else "" for place in places]
    return [
        brief if brief and short.count(brief) == 1 and brief not in full else whole
        for brief, whole in zip(short, full, strict=True)
    ]


def _as_input(value: Any, floats: Any) -> Any:
    torch = import_torch()
    tensor = value.detach().to("cpu", copy=True) if is_tensor(value) else torch.from_numpy(np.array(value, order="C"))
    # Environments give float64 where policies take float32.
    return tensor.to(floats) if not is_tensor(value) and tensor.dtype == torch.float64 else tensor


def _chosen_names(names: Sequence[str] | None, defaults: list[str], option: str) -> list[str]:
    """Return the user's names, once they are seen to fit, or else the defaults."""
    if names is None:
        given = defaults
    else:
        given = [names] if isinstance(names, str) else list(names)
    if len(given) != len(defaults) or not all(isinstance(name, str) and name for name in given):
        raise ValueError(f"{option} needs one name for each of {', '.join(defaults)}, and not {names!r}")
    return given


class Interface:
    """A module's inputs and outputs as flat lists of ports. `flat` is the module as a function between the two."""

    def __init__(self, module: Any, example: Any, input_names: Sequence[str] | None) -> None:
        torch = import_torch()
        arguments, by_keyword = _arguments(module, example)
        found = list(leaves(arguments))
        if not found:
            raise ValueError("example_inputs holds no tensor")
        floats = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
        self._places = [place for place, _ in found]
        names = _chosen_names(input_names, _names(self._places), "input_names")
        self.inputs = [Port(name, _as_input(value, floats)) for name, (_, value) in zip(names, found, strict=True)]
        self.outputs: list[Port] = []
        self.carried: dict[int, int] = {}  # the index of each recurrent input -> that of its next value

        def call(tensors: Sequence[Any]) -> Any:
            filled = _refill(arguments, iter(tensors))
            return module(**filled) if by_keyword else module(*filled.values())

        self._call = call
        self.flat = _flat_module(module, call)

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        with import_torch().no_grad():
            return [output.clone() for output in self.flat(*(tensor.clone() for tensor in tensors))]

    def name_outputs(self, given: Sequence[str] | None, recurrent: str | Sequence[str] | Mapping[str, str]) -> None:
        """Run the example to fill in `outputs`, and find which of them are the next values of recurrent inputs."""
        try:
            with import_torch().no_grad():
                result = self._call([port.example.clone() for port in self.inputs])
        except SavegameError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{port.name} {tuple(port.example.shape)}" for port in self.inputs)
            raise ValueError(f"the module fails on example_inputs ({shapes}): {error!r}") from error
        found = list(leaves(result))
        wanted = [recurrent] if isinstance(recurrent, str) else list(recurrent)
        states = [index for name in wanted for index in self._inputs_called(name)]
        count = len(found) - len(states)
        if count < 0 or not found:
            raise ValueError(f"the module returns {len(found)} tensors, and it must return its next state as well")
        places = [("output", *place) for place, _ in found]
        if isinstance(recurrent, Mapping):
            defaults = _names(places)
        else:
            self.carried = dict(zip(states, range(count, len(found)), strict=True))
            alone = count == 1 and all(isinstance(part, int) for part in places[0][1:])
            defaults = ["output"] if alone else _names(places[:count])
            defaults += (f"next_{self.inputs[index].name}" for index in states)
        taken = [port.name for port in self.inputs]
        names = _chosen_names(given, [f"output_{name}" if name in taken else name for name in defaults], "output_names")
        if len({*taken, *names}) < len(taken) + len(names):
            raise ValueError(f"inputs and outputs must all have different names: {', '.join(taken + names)}")
        self.outputs = [Port(name, tensor) for name, (_, tensor) in zip(names, found, strict=True)]
        if isinstance(recurrent, Mapping):
            if len(states) != len(recurrent) or not set(recurrent.values()) <= set(names):
                raise ValueError(f"recurrent must map inputs ({', '.join(taken)}) to outputs ({', '.join(names)})")
            self.carried = dict(zip(states, map(names.index, recurrent.values()), strict=True))
        for index, other in self.carried.items():
            state, following = self.inputs[index], self.outputs[other]
            if state.example.shape != following.example.shape or state.example.dtype != following.example.dtype:
                raise ValueError(
                    f"recurrent: the output {following.describe()} cannot be fed back as {state.describe()}. The next "
                    "state must be the last thing that the module returns, or be named: recurrent={input: output}."
                )

    def _inputs_called(self, name: str) -> list[int]:
        """Return the index of the input of this name, or else the indexes of all tensors in this argument."""
        found = [index for index, port in enumerate(self.inputs) if port.name == name]
        found = found or [index for index, place in enumerate(self._places) if place[0] == name]
        if not found:
            raise ValueError(f"recurrent names {name!r}, but the inputs are {', '.join(p.name for p in self.inputs)}")
        return found


def _flat_module(module: Any, call: Callable[[Sequence[Any]], Any]) -> Any:
    class Flat(import_torch().nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(tensor for _, tensor in leaves(call(tensors)))

    return Flat().eval()
