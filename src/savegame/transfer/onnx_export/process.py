"""Exports a checkpoint in a process of its own. In a thread, the exporters would disturb the training beside them."""

from __future__ import annotations

import faulthandler
import io
import json
import logging
import logging.handlers
import operator
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from savegame.arrays import import_torch, is_tensor
from savegame.errors import SavegameError, StateMismatchError, UnsupportedValueError
from savegame.run import Checkpoint
from savegame.transfer.onnx_export import Options, checked_model
from savegame.transfer.onnx_export.copying import cpu_copy
from savegame.transfer.warm import warm_start

log = logging.getLogger("savegame")

_MARK = b"\0savegame\0"  # start-up hooks may print before the reply
_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve(*sys.argv[2:])"


@dataclass
class Job:
    """All that the other process needs for an export, apart from the checkpoint."""

    module: Any  # a module, a dict of items, or a function that makes either
    example_inputs: Any
    item: str
    wrap: Callable[[Any], Any] | None
    options: Options

    def pack(self) -> bytes:
        """Pickle the job. The main script's classes and functions go with their code, so it is not run again."""
        import cloudpickle

        torch = import_torch()
        held = self.module.values() if isinstance(self.module, Mapping) else [self.module]
        modules = [value for value in held if isinstance(value, torch.nn.Module)]
        copies: dict[int, Any] = {}
        copied: set[int] = set()

        class Packer(cloudpickle.CloudPickler):
            def reducer_override(self, value: Any) -> Any:
                is_module = isinstance(value, torch.nn.Module)
                # A closure over a live object must see the checkpoint's values, and not those of today.
                if (is_module or is_tensor(value) or type(value) is np.ndarray) and id(value) in copies:
                    return operator.getitem, ((copies[id(value)],), 0)
                if is_module and modules and id(value) not in copied and value.state_dict():
                    raise TypeError(
                        f"they use a {type(value).__name__} whose weights would not come from the checkpoint. "
                        "To restore it too, pass a dict of items as the module"
                    )
                if is_tensor(value) and not (value.is_cpu and value.is_leaf):
                    return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
                if is_module and torch.nn.utils.parametrize.is_parametrized(value):
                    return object.__new__, (type(value),), vars(value)  # its own __getstate__ only refuses
                return super().reducer_override(value)

        try:
            job = replace(self, module=cpu_copy(self.module, modules, copies))
            copied.update(map(id, copies.values()))
            Packer(file := io.BytesIO()).dump(job)
        except Exception as error:
            raise UnsupportedValueError(
                f"OnnxExport cannot send the module, its inputs and wrap= to another process: {error}. "
                "For a module that cannot be copied, pass a function that builds one."
            ) from error
        return file.getvalue()

    def run(self, checkpoint: Checkpoint) -> bytes:
        """Load the checkpoint into the module, and return the bytes of its ONNX file."""
        torch, module = import_torch(), self.module
        if not isinstance(module, torch.nn.Module | Mapping):
            module = module()
        if isinstance(module, Mapping):
            checkpoint.restore(module)
        else:
            report = warm_start(module, checkpoint, item=self.item)
            if report.missing or report.mismatched or report.unexpected:
                raise StateMismatchError(f"the checkpoint does not fit the module.\n{report}")
        module = module if self.wrap is None else self.wrap(module)
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"wrap must return a torch.nn.Module, not {type(module).__name__}")
        return checked_model(module.cpu().eval(), self.example_inputs, checkpoint.step, self.options)


def export(job: bytes, checkpoint: Path, timeout: float) -> bytes:
    """Run a packed job in a new process, and return the bytes of the ONNX file.

    The process writes nothing itself, so one that outlives a killed run does no harm.
    """
    search_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
    quiet = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            [sys.executable, "-c", _START, search_path, str(checkpoint), str(timeout)],
            input=job,
            capture_output=True,
            timeout=timeout,
            env={**os.environ, **quiet},
            start_new_session=True,  # a Ctrl-C is for the training, which then waits for this export
        )
    except subprocess.TimeoutExpired:
        raise SavegameError(f"the export was stopped after {timeout:g} s. Raise timeout= if it needs more.") from None
    _, marked, reply = done.stdout.partition(_MARK)
    if done.returncode or not marked:
        last_lines = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[-10:])
        raise SavegameError(f"the export process ended with code {done.returncode}.\n{last_lines}".strip())
    model, problem, warnings = pickle.loads(reply)
    if problem is not None:
        raise SavegameError(problem)
    for warning in warnings:
        log.warning("%s", warning)
    return bytes(model)


def serve(checkpoint: str, timeout: str) -> None:
    """Be the other process: read a job from stdin, and write the reply to stdout."""
    faulthandler.dump_traceback_later(float(timeout) + 10, exit=True)  # in case no parent is left to stop it
    reply = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the module prints must not get into the reply
    log.addHandler(heard := logging.handlers.BufferingHandler(1000))
    model = problem = None
    try:
        model = pickle.loads(sys.stdin.buffer.read()).run(Checkpoint(checkpoint))
    except Exception as error:
        problem = str(error) if isinstance(error, SavegameError) else f"{type(error).__name__}: {error}"
    warnings = [record.getMessage() for record in heard.buffer if record.levelno >= logging.WARNING]
    reply.write(_MARK + pickle.dumps((model, problem, warnings)))
    reply.close()
    os._exit(0)  # a thread that some import started must not keep it alive
