"""The files that ML-Agents and Unity read, written from checkpoints in the background."""

from __future__ import annotations

import inspect
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mlagents.torch_utils import torch
from mlagents.trainers.settings import SerializationSettings
from mlagents.trainers.torch_entities.model_serialization import ModelSerializer, exporting_to_onnx

from savegame import Checkpoint
from savegame.integrations import require
from savegame.listeners import File, Start, TorchFile, pattern_in

NUMBERED = "numbered"  # in a checkpoint's meta: it gets a .pt and an ONNX file of its own
STATUS = "training_status"  # the item that holds the text of training_status.json


def item_name(module_name: str) -> str:
    """Return the name of the item that holds what ML-Agents calls, say, "Optimizer:critic"."""
    return module_name.lower().replace(":", "_")


def native(checkpoint: Checkpoint, modules: Mapping[str, Any]) -> dict[str, Any]:
    """Return as much of `modules` as the checkpoint has, in the layout of ML-Agents' .pt files."""
    return {name: checkpoint.load(item_name(name)) for name in modules if item_name(name) in checkpoint.items}


def _is_numbered(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.meta.get(NUMBERED))


class NumberedTorchFile(TorchFile):
    """The .pt files. `path` names each, since a saver only learns the behavior's name when it is asked to save."""

    def __init__(self, path: Callable[[int, str], Path], build: Callable[[Checkpoint], Any], keep: int | None) -> None:
        super().__init__("{step}.pt", when=_is_numbered, build=build, keep=keep)
        self._named = path

    def path_of(self, step: int) -> Path:
        return self._named(step, "pt")


class OnnxFile(File):
    """The ONNX files. They are traced on the training thread, since tracing draws from the generator."""

    def __init__(self, path: Callable[[int, str], Path], policy: Any, keep: int | None) -> None:
        super().__init__("{step}.onnx", self._write_traced, when=self._is_traced, keep=keep)
        self._named = path
        self._policy = policy
        self._traced: dict[int, bytes | Exception] = {}

    def _is_traced(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.step in self._traced and _is_numbered(checkpoint)

    def trace(self, step: int) -> None:
        self.wait()
        self._traced = dict(list(self._traced.items())[-1:])  # the save in flight may not have been committed yet
        try:
            self._traced[step] = to_onnx(self._policy)
        except Exception as error:  # becomes an alert, and training goes on
            self._traced[step] = error

    def resumed(self, start: Start) -> None:
        report = start.report
        if report and not report.skipped and _is_numbered(report.checkpoint) and not self.path_of(start.step).exists():
            self.trace(start.step)  # a kill came between the checkpoint and its file
        super().resumed(start)

    def path_of(self, step: int) -> Path:
        return self._named(step, "onnx")

    def _write_traced(self, checkpoint: Checkpoint, file: Any) -> None:
        model = self._traced[checkpoint.step]
        if isinstance(model, Exception):
            raise model
        file.write(model)


def to_onnx(policy: Any) -> bytes:
    """Return the graph that Unity expects, with ML-Agents' own inputs and outputs."""
    layout = ModelSerializer(policy)
    require(layout, "dummy_input", "input_names", "output_names", "dynamic_axes", framework="mlagents")
    # The exporter that torch now defaults to fails on these networks.
    legacy = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    devices = {weights.device for weights in policy.actor.parameters() if weights.is_cuda}
    file = io.BytesIO()
    with exporting_to_onnx(), torch.random.fork_rng(devices=list(devices)):
        torch.onnx.export(
            policy.actor,
            layout.dummy_input,
            file,
            opset_version=SerializationSettings.onnx_opset,
            input_names=layout.input_names,
            output_names=layout.output_names,
            dynamic_axes=layout.dynamic_axes,
            **legacy,
        )
    return file.getvalue()


def status_file(folder: Path) -> File:
    """Return the listener for training_status.json, which ML-Agents itself writes only on a clean exit."""
    return File(pattern_in(folder, "training_status.json"), lambda saved, file: file.write(saved.load(STATUS).encode()))
