"""Other tools' checkpoints as trees. No code from a file runs, and nothing that a file names is imported.

A Stable-Baselines3 zip gives `data`, `policy`, the optimizers and `pytorch_variables`. TorchScript gives the module as
a record, whose field `CONSTANTS` has the weights of a frozen one. flax's files need `msgpack`, and Orbax's folders
`orbax-checkpoint`. Those, and pickled JAX arrays, give NumPy arrays, and so does safetensors where torch is not
installed. In any other folder, shards are joined, JSON is parsed, and YAML is text.

Tensors, arrays, containers, namespaces, paths, dates and OmegaConf configs are built by savegame's own code. Subclasses
of `dict`, `list` and `Tensor` come back as the plain type. All else is a `Record`, quantized, meta and CSR tensors
included. Its fields depend on what was in the file:

- For an object, such as `TrainingArguments` or a whole `nn.Module`: its attributes.
- For an enum member: `value`.
- For a named tuple, or any other call: `_0`, `_1`, ..., which `record[0]` reads too.
- For state or contents in a form of the class's own: `_state`, `_items`.
- For a class or function: none, or `name` if its code was in the file.
- For a reference from an object back to one that holds it: none; its `type_name` is `savegame:Cycle`.

A valid file raises `UnsupportedValueError` for these causes:

- It is larger than the machine's memory when unpacked, or an allocation fails.
- It has over 10 million values, and over 10 for each byte of the file, counting each repeat of a shared value. Or its
  data is over 4 GB and over 100 times the file's size, counting expanded tensors in full.
- It passes Python's recursion limit, or lies inside more than 3 archives.
- It has a newer dtype of safetensors, such as `F4`.
- It is an encrypted zip, or comes from TensorFlow, HDF5, `torch.distributed.checkpoint`, `torch.export`,
  `torch.package`, joblib or a big-endian machine.

For a file that is no checkpoint, `CorruptCheckpointError` says what it is instead, such as a Git LFS pointer or an
error page. The checksums in zip files are checked. Safetensors files and plain pickles have none.
"""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

from savegame.errors import CheckpointNotFoundError, SavegameError, UnsupportedValueError
from savegame.store import durable
from savegame.transfer.foreign import containers, conversions
from savegame.transfer.foreign.reading import LeftOut

__all__ = ["read_foreign"]

log = logging.getLogger("savegame")


def read_foreign(path: str | os.PathLike[str]) -> Any:
    """Read another tool's checkpoint, without running any code from it.

    It opens `torch.save` files, pickles, safetensors, `.npy`, `.npz` and Stable-Baselines3 zips, among others. Tensors
    arrive on the CPU, and objects of other classes as inert `Record`s. `savegame.save` can store the result. A warning
    names whatever was left out.

    Args:
        path: A local file, whose format is found from its content. A folder is read as a dict of its files.
    """
    left_out = LeftOut()
    tree = read_path(path, left_out)
    for sentence in left_out.sentences():
        log.warning("%s", sentence)
    return tree


def read_path(path: str | os.PathLike[str], left_out: LeftOut) -> Any:
    """Read a file or a folder as `read_foreign` does, and note in `left_out` what was not read."""
    if "://" in os.fspath(path):
        raise ValueError(f"read_foreign reads local files. Download {path} first.")
    found = durable.absolute(path)
    if containers.is_savegame(found):
        raise SavegameError(f"{found} was written by savegame. Read it with savegame.load(), which verifies it.")
    if found.is_dir():
        return containers.read_folder(found, left_out)
    if conversions.is_tensorflow_file(found):
        raise UnsupportedValueError(conversions.for_tensorflow(found.with_suffix("")))
    if not found.exists() and conversions.is_tensorflow_file(Path(f"{found}.index")):  # how TensorFlow names one
        raise UnsupportedValueError(conversions.for_tensorflow(found))
    if not found.is_file():
        zipped = f"{found.name}.zip"  # Stable-Baselines3 adds the suffix by itself
        hint = f" Did you mean {zipped}?" if found.with_name(zipped).exists() else ""
        raise CheckpointNotFoundError(f"{found} {'is not a file' if found.exists() else 'does not exist'}.{hint}")
    return containers.read_file(found, left_out)
