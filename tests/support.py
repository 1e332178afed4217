"""What tests in every area need."""

import collections
import dataclasses
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent


def assert_same(actual, expected, path="value"):
    """Equal in type, structure, order and bits."""
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert _tensor_bytes(actual) == _tensor_bytes(expected), f"{path} differs"
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        if expected.dtype == object:
            assert_same(actual.tolist(), expected.tolist(), path)
        else:
            assert actual.tobytes() == expected.tobytes(), f"{path} differs"
    elif isinstance(expected, dict):
        assert_same(list(actual), list(expected), f"{path} keys")
        for key, one, other in zip(expected, actual.values(), expected.values(), strict=True):
            assert_same(one, other, f"{path}.{key}")
    elif isinstance(expected, list | tuple | collections.deque):
        assert len(actual) == len(expected), f"{path}: length {len(actual)}, not {len(expected)}"
        assert getattr(actual, "maxlen", None) == getattr(expected, "maxlen", None), path
        for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
            assert_same(one, other, f"{path}.{index}")
    elif dataclasses.is_dataclass(expected) and hasattr(expected, "__dict__"):
        assert_same(vars(actual), vars(expected), path)
    elif isinstance(expected, float):
        assert (math.isnan(actual) and math.isnan(expected)) or actual.hex() == expected.hex(), f"{path} differs"
    else:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"


def _tensor_bytes(tensor):
    import torch

    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.reshape(-1).view(torch.uint8).numpy().tobytes() if plain.numel() else b""


def script_environment(**extra):
    """Scripts can import from `tests`, and keep to one thread so that parallel tests do not starve each other."""
    path = os.pathsep.join(map(str, (ROOT, ROOT / "src", ROOT / "tests/startup")))
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **extra}


def run_python(*arguments, returncode=0, timeout=300, cwd=None, **environment):
    """Run a new interpreter. `returncode=None` takes any."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, cwd=cwd, env=script_environment(**environment)
    )
    assert returncode in (None, result.returncode), f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def run_code(code, *arguments, **options):
    return run_python("-c", textwrap.dedent(code), *arguments, **options)


def flip_bit(path, offset=-1):
    """Damage a file in place, so that every hard link to it is damaged too."""
    path = Path(path)
    mode = path.stat().st_mode
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    path.chmod(mode)
