"""Formats that only their own library reads. Names each, and gives the command that converts it to one that we read."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path

_TABLE_FOOTER = bytes.fromhex("57fb808b247547db")  # ends the index of a TensorFlow checkpoint
_TENSORFLOW_SUFFIX = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})")
_FROM_TENSORFLOW = (
    "import sys, numpy, tensorflow as tf; c = tf.train.load_checkpoint(sys.argv[1]); numpy.savez(sys.argv[2], "
    "**{k.split('/.ATTRIBUTES')[0].replace('/', '.'): c.get_tensor(k) "
    "for k, t in c.get_variable_to_dtype_map().items() if t != tf.string})"
)
_FROM_HDF5 = (
    "import sys, numpy, h5py; f = h5py.File(sys.argv[1]); keys = []; f.visit(keys.append); numpy.savez(sys.argv[2], "
    "**{k.replace('/', '.'): f[k][()] for k in keys if isinstance(f[k], h5py.Dataset)})"
)
_KERNELS = "Dense kernels of TensorFlow and Keras are (inputs, outputs), as in flax. Transpose them for torch."


def is_tensorflow_file(path: Path) -> bool:
    """Return True for the files of a TensorFlow checkpoint: PREFIX.index, PREFIX.meta and PREFIX.data-*."""
    if not _TENSORFLOW_SUFFIX.fullmatch(path.suffix):
        return False
    index = path.with_suffix(".index")
    if not index.is_file() or index.stat().st_size < len(_TABLE_FOOTER):
        return False
    with index.open("rb") as file:
        file.seek(-len(_TABLE_FOOTER), os.SEEK_END)
        return file.read() == _TABLE_FOOTER


def for_tensorflow(prefix: Path) -> str:
    advice = _advice(f'python -c "{_FROM_TENSORFLOW}"', prefix, ".npz")
    return f"{prefix}.index is a TensorFlow checkpoint, {advice}\n{_KERNELS}"


def for_hdf5(path: Path) -> str:
    advice = _advice(f'python -c "{_FROM_HDF5}"', path, ".npz")
    return f"{path} is an HDF5 file, {advice}\n{_KERNELS}"


def for_distributed_checkpoint(folder: Path) -> str:
    advice = _advice("python -m torch.distributed.checkpoint.format_utils dcp_to_torch", folder, ".pt")
    return f"{folder} is a folder of torch.distributed.checkpoint, {advice}"


def _advice(program: str, source: Path, suffix: str) -> str:
    converted = f"{source}{suffix}"
    command = f"{program} {shlex.join([str(source), converted])}"
    return f"which savegame does not read. Convert it, and pass {converted} instead:\n  {command}"
