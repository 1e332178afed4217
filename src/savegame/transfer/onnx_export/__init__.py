"""ONNX export that is checked against the module before the file appears.

The file has up to 2 GiB. In the example, keep the batch dimension, and note that numbers, flags and None become
constants. An input that no output depends on may be left out. The metadata has `step`, `savegame_version`, `recurrent`,
and the `name`, `shape` and `dtype` of the `inputs` and `outputs` as JSON.

The check uses the example, and random inputs around it at batch sizes 1 and 3, for 20 steps if the module is recurrent.
So a real observation makes it stronger. Integers must be equal. A float may differ by `tolerance` times the largest
magnitude in its output, which counts as at least 0.1, plus eight times the change that the last bit of the inputs
makes. A Python `if` on a tensor's value logs a warning. onnxruntime is imported with `ORT_DISABLE_TELEMETRY=1`, unless
that variable is set.
"""

from __future__ import annotations

import importlib.util
import json
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from savegame._version import __version__
from savegame.arrays import import_torch
from savegame.errors import SaveFailedError, SavegameError, missing_extra
from savegame.policy import quantities
from savegame.state.global_random import generators_kept
from savegame.store import durable
from savegame.transfer.files import write_atomically
from savegame.transfer.onnx_export import batches, checking, converting
from savegame.transfer.onnx_export.copying import confined_to, cpu_copy
from savegame.transfer.onnx_export.interface import Interface

__all__ = ["export_onnx"]

log = logging.getLogger("savegame")

_OWN_METADATA = ("step", "inputs", "outputs", "recurrent", "savegame_version")
_MOST_BYTES = (1 << 31) - 1  # protobuf's limit


def export_onnx(
    module: Any,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    step: int | None = None,
    recurrent: str | Sequence[str] | Mapping[str, str] = (),
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    batch_axes: Mapping[str, int | None] | None = None,
    metadata: Mapping[str, Any] | None = None,
    tolerance: float = 1e-4,
    unchecked: Collection[str] = (),
    opset: int | None = None,
    dynamo: bool | None = None,
) -> Path:
    """Write a torch module in evaluation mode as one ONNX file with a dynamic batch, once onnxruntime agrees with it.

    The module and the global generators stay as they are, provided that no other thread is drawing from those.

    Args:
        module: The torch module.
        example_inputs: A batched tensor, a dict of them, or a tuple of `forward`'s arguments.
        path: The file to write.
        step: A step to record in the file's metadata.
        recurrent: The arguments that are state, whose next values the module returns last. Or a dict from each such
            input's name to its output's name.
        input_names: A name for each input tensor, in order. The default is the dict keys and argument names.
        output_names: A name for each output tensor, in order.
        batch_axes: The batch axis by input name, or None for an input that has none. By default it is found by trial.
        metadata: More entries for the file's metadata. A value that is not text is stored as JSON.
        tolerance: How far a float may be from the module's, relative to the largest magnitude in its output.
        unchecked: Outputs that are sampled, of which only the shape is checked.
        opset: The ONNX opset. The default is 17 for a traced module.
        dynamo: False traces, and True uses `torch.export`. By default both are tried, in that order.
    """
    require_packages("torch", "onnx", "onnxruntime")
    target = durable.absolute(path)
    options = Options(recurrent, input_names, output_names, batch_axes, metadata, tolerance, unchecked, opset, dynamo)
    torch = import_torch()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    step = None if step is None else quantities.count(step, "step", least=0)
    # The caller may be in a mode that tracing would record.
    with generators_kept(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        model = checked_model(cpu_copy(module, [module], {}), example_inputs, step, options)
    try:
        write_atomically(target, lambda sink: sink.write(model))
    except OSError as error:
        raise SaveFailedError(f"{target} could not be written: {error}") from error
    return target


def require_packages(*packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise missing_extra("ONNX export", "onnx", *missing)


@dataclass
class Options:
    """The keyword arguments of `export_onnx`, checked and normalised."""

    recurrent: str | Sequence[str] | Mapping[str, str] = ()
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    batch_axes: Mapping[str, int | None] | None = None
    metadata: Mapping[str, Any] | None = None
    tolerance: float = 1e-4
    unchecked: Collection[str] = ()
    opset: int | None = None
    dynamo: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.recurrent, Collection) or not all(isinstance(name, str) for name in self.recurrent):
            raise TypeError('recurrent must name the arguments that are state, as in recurrent="hidden"')
        if not 0 <= self.tolerance < float("inf"):
            raise ValueError(f"tolerance must be a finite number from 0 up, not {self.tolerance!r}")
        self.unchecked = [self.unchecked] if isinstance(self.unchecked, str) else list(self.unchecked)
        self.opset = None if self.opset is None else quantities.count(self.opset, "opset")
        if clashing := [key for key in self.metadata or {} if key in _OWN_METADATA]:
            raise ValueError(f"the metadata key {clashing[0]!r} is written by savegame. Choose another.")
        self.metadata = {str(key): _metadata_text(value) for key, value in (self.metadata or {}).items()}


def _metadata_text(value: Any) -> str:
    def listed(inner: Any) -> Any:
        if not hasattr(inner, "tolist"):
            raise TypeError(f"metadata must be text or fit into JSON, and a {type(inner).__name__} does not")
        return inner.tolist()

    return value if isinstance(value, str) else json.dumps(value, default=listed)


def checked_model(module: Any, example_inputs: Any, step: int | None, options: Options) -> bytes:
    """Export a module, check the result against it, and return the file's bytes.

    `module` must be a copy that nothing else uses.
    """
    if sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers())) > _MOST_BYTES:
        raise SavegameError("The module takes over 2 GiB, which is more than one ONNX file can hold.")
    interface = _interface(module, example_inputs, options)
    cases = list(checking.cases_for(interface))
    failures: list[tuple[bool, Exception]] = []
    for dynamo in converting.exporters(options.dynamo):
        try:
            model, frozen = converting.convert(interface, options.opset, dynamo=dynamo)
            _annotate(model, interface, step, options)
            data: bytes = model.SerializeToString()
            checking.compare(data, interface, cases, options.tolerance, options.unchecked)
        except Exception as error:
            failures.append((dynamo, error))
            continue
        if frozen:
            log.warning(
                "The ONNX export took a tensor's value for a constant at %s. It passed the check, but if that is a "
                "branch, other inputs may need the other side. Use torch.where() there.",
                ", ".join(frozen),
            )
        return data
    differs = any(isinstance(error, checking.Mismatch) for _, error in failures)
    lines = [f"The ONNX export {'does not match the module' if differs else 'failed'}, so no file was written."]
    lines += (f"  dynamo={dynamo}: {_root_cause(error)}" for dynamo, error in failures)
    raise SavegameError("\n".join(lines)) from failures[0][1]


def _interface(module: Any, example_inputs: Any, options: Options) -> Interface:
    """Name the module's inputs and outputs and find their batch axes. Raise if an export could not be checked."""
    interface = Interface(module, example_inputs, options.input_names)
    with confined_to(module):
        interface.name_outputs(options.output_names, options.recurrent)
    inputs, outputs = {port.name: port for port in interface.inputs}, {port.name for port in interface.outputs}
    if not set(options.unchecked) < outputs:
        raise ValueError(f"unchecked may name some of the outputs, but not all: {', '.join(sorted(outputs))}")
    for name, axis in (options.batch_axes or {}).items():
        if name not in inputs or axis not in (None, *range(inputs[name].example.ndim)):
            raise ValueError(f"batch_axes: {name!r} must be one of {', '.join(inputs)}, and {axis} one of its axes")
    checking.check_repeatable(interface, options.unchecked)
    for port, axis in zip(interface.outputs, batches.find_axes(interface, options.batch_axes or {}), strict=True):
        port.batch_axis = axis
    return interface


def _annotate(model: Any, interface: Interface, step: int | None, options: Options) -> None:
    """Write into the model's metadata what a program needs to know to run it."""
    used = {value.name for value in model.graph.input}  # an exporter drops an input that no output depends on
    carried = {interface.inputs[state].name: interface.outputs[fed].name for state, fed in interface.carried.items()}
    entries = {
        **({} if step is None else {"step": step}),
        "inputs": [port.describe() for port in interface.inputs if port.name in used],
        "outputs": [port.describe() for port in interface.outputs],
        "recurrent": {name: following for name, following in carried.items() if name in used},
        "savegame_version": __version__,
        **(options.metadata or {}),
    }
    for key, value in entries.items():
        model.metadata_props.add(key=key, value=_metadata_text(value))


def _root_cause(error: BaseException) -> str:
    if isinstance(error, checking.Mismatch):
        return str(error)
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
