"""Runs one of torch's two ONNX exporters.

Neither can stand in for the other. The tracer is the only one that serves on torch 2.4, is many times faster, and keeps
an LSTM's batch free. The one built on `torch.export` knows operators that the tracer lacks, such as `sinh`.
"""

from __future__ import annotations

import inspect
import io
import warnings
from typing import Any

from savegame.arrays import import_torch
from savegame.transfer.onnx_export import batches
from savegame.transfer.onnx_export.interface import Interface

_TRACED_SIZE = 2  # torch.export takes a size of 1 for a constant, and the check uses other sizes than this
_OPSET = 17  # which torch 2.4 and old runtimes support


def exporters(dynamo: bool | None) -> list[bool]:
    """Return the values of `dynamo` to try: the user's choice, or else the tracer and then `torch.export`."""
    has_both = "dynamic_shapes" in inspect.signature(import_torch().onnx.export).parameters
    if dynamo and not has_both:
        raise ValueError("dynamo=True needs torch 2.6 or later. Upgrade torch, or leave dynamo= out.")
    if dynamo is not None:
        return [bool(dynamo)]
    return [False, True] if has_both else [False]


def convert(interface: Interface, opset: int | None, *, dynamo: bool) -> tuple[Any, list[str]]:
    """Return the ModelProto, and the places at which tracing took a tensor's value for a constant."""
    import onnx

    torch = import_torch()
    inputs = tuple(batches.at_size(port, _TRACED_SIZE) for port in interface.inputs)
    names = {
        "input_names": [port.name for port in interface.inputs],
        "output_names": [port.name for port in interface.outputs],
    }
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", module=r"(torch|tensordict)\.")
        if dynamo:
            free = torch.export.Dim.AUTO
            shapes = tuple(None if port.batch_axis is None else {port.batch_axis: free} for port in interface.inputs)
            options = {"dynamo": True, "dynamic_shapes": (shapes,), "opset_version": opset, "verbose": False}
            model = torch.onnx.export(interface.flat, inputs, **names, **options).model_proto
        else:
            ports = [port for port in (*interface.inputs, *interface.outputs) if port.batch_axis is not None]
            options = {
                "dynamo": False,
                "dynamic_axes": {port.name: {port.batch_axis: "batch"} for port in ports},
                "opset_version": opset or _OPSET,
            }
            torch.onnx.export(interface.flat, inputs, file := io.BytesIO(), **names, **options)
            model = onnx.load_from_string(file.getvalue())
    _declare_shapes(model, interface)
    frozen = [f"{w.filename}:{w.lineno}" for w in caught if "Converting a tensor to" in str(w.message)]
    return model, list(dict.fromkeys(frozen))


def _declare_shapes(model: Any, interface: Interface) -> None:
    """Write each port's shape anew. The exporters leave some fixed sizes symbolic, and give the batch many names."""
    shapes = {port.name: port.describe()["shape"] for port in (*interface.inputs, *interface.outputs)}
    for value in (*model.graph.input, *model.graph.output):
        if value.name in shapes:
            dimensions = value.type.tensor_type.shape.dim
            del dimensions[:]
            for size in shapes[value.name]:
                dimensions.add(**{"dim_param" if size == "batch" else "dim_value": size})
