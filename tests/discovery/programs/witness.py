"""Records a program's state at each pass, with no help from savegame, and kills the program at pass KILL."""

import glob
import hashlib
import json
import os
import time

import numpy as np
import torch


def digest(value):
    array = np.asarray(value.detach() if isinstance(value, torch.Tensor) else value)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()[:12]}"


def weights_of(module):
    return {name: digest(value) for name, value in (*module.named_parameters(), *module.named_buffers())}


def slots_of(module, *optimizers):
    """By the module's parameters, so an optimizer that has lost hold of them shows nothing."""
    return {
        f"{name}.{slot}": digest(value)
        for name, parameter in module.named_parameters()
        for optimizer in optimizers
        for slot, value in optimizer.state.get(parameter, {}).items()
    }


def tick(n, **state):
    print(json.dumps({"pass": n, **state}), flush=True)
    if os.environ.get("KILL") == str(n):
        deadline = time.monotonic() + 60
        while not glob.glob("run/step-*") and time.monotonic() < deadline:
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
