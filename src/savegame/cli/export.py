"""`savegame export`"""

from __future__ import annotations

import os
import zipfile
from typing import Any

import click
import numpy as np

from savegame.cli import common, contents
from savegame.format import dtypes, safetensors
from savegame.format.specs import ArraySpec
from savegame.run import Checkpoint
from savegame.store import durable
from savegame.transfer import files


@click.command()
@click.argument("path")
@click.argument("which", required=False)
@click.option("--item", default="policy", show_default=True, help="An item or a dotted path.")
@click.option("--output", "-o", required=True, metavar="FILE", help="A .safetensors, .pt or .npz file.")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@common.json_option
def command(path: str, which: str | None, item: str, output: str, overwrite: bool, as_json: bool) -> None:
    """Write one item as a file for other tools.

    A .pt file holds the whole item. The other two hold its arrays by dotted name, and need no torch.
    """
    target = durable.absolute(output)
    if target.suffix not in (".safetensors", ".npz", ".pt", ".pth"):
        raise click.UsageError("The output's name must end in .safetensors, .pt or .npz.")
    if os.path.lexists(target) and not overwrite:
        raise click.ClickException("The output exists. Pass --overwrite to replace it.")
    checkpoint, left_out = common.find(path, which), []
    if target.suffix in (".pt", ".pth"):
        files.save_torch(checkpoint.load(item), target)
    else:
        values = contents.values(checkpoint, [item])
        arrays = [value for value in values if value.spec]
        left_out = [value.path for value in values if not value.spec]
        keys = [value.path.removeprefix(f"{item}.") for value in arrays]
        if not arrays:
            raise ValueError(f"{item} has no arrays. Export it as .pt.")
        if len(set(keys)) < len(keys) or "__metadata__" in keys:  # safetensors keeps that name for itself
            raise ValueError(f"{item} has two arrays of one name. Export it as .pt.")
        write = _write_npz if target.suffix == ".npz" else _write_safetensors
        files.write_atomically(target, lambda sink: write(sink, checkpoint, dict(zip(keys, arrays, strict=True))))
    note = f" {len(left_out)} values that are no arrays are left out; a .pt file holds them." if left_out else ""
    text = f"Wrote {item} of step {checkpoint.step} to {target}.{note}"
    common.report(as_json, text, path=target, step=checkpoint.step, left_out=left_out)


def _spec(value: contents.Value) -> ArraySpec:
    assert value.spec
    return value.spec


def _write_safetensors(sink: files.Sink, checkpoint: Checkpoint, arrays: dict[str, contents.Value]) -> None:
    """Write the widest elements first, so that every array is aligned without padding."""
    tensors, at = [], 0
    for key in sorted(arrays, key=lambda key: -_alignment(_spec(arrays[key]))):
        spec = _spec(arrays[key])
        tensors.append(safetensors.Tensor(key, *safetensors.stored_as(spec.dtype, spec.shape), at, at + spec.nbytes))
        at += spec.nbytes
    sink.write(safetensors.header(tensors))
    for data in contents.read(checkpoint, [arrays[tensor.key] for tensor in tensors]):
        sink.write(data.data)


def _alignment(spec: ArraySpec) -> int:
    """Return the largest power of two that divides the size of an element."""
    size = dtypes.item_bytes(spec.dtype)
    return size & -size


def _write_npz(sink: Any, checkpoint: Checkpoint, arrays: dict[str, contents.Value]) -> None:
    with zipfile.ZipFile(sink, "w") as archive:
        for (key, value), data in zip(arrays.items(), contents.read(checkpoint, list(arrays.values())), strict=True):
            array = contents.as_numpy(data, _spec(value).dtype)
            if array is None:
                raise ValueError(
                    f"NumPy has no type for {value.path}, which is {_spec(value).dtype}. Export it as .pt."
                )
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.reshape(_spec(value).shape), allow_pickle=False)
