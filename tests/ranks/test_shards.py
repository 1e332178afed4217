"""Reading any box of a tensor from any grid of shards, and manifests whose shards are wrong."""

import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from savegame import CorruptCheckpointError
from savegame.arrays import leaf_of
from savegame.format import manifest
from savegame.format.manifest import Item, Manifest
from savegame.format.specs import ArraySpec, FileSpec, shards_fill
from savegame.store import shards
from tests.support import assert_same


def spans(size):
    cuts = st.sets(st.integers(0, size)).map(lambda inner: sorted({0, size, *inner}))
    return cuts.map(lambda at: [(start, stop - start) for start, stop in itertools.pairwise(at)])


def box(tensor, offset, shape):
    return tensor[tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))]


def sharded(dtype, shape, cells):
    spec = ArraySpec("w", "tensor", dtype, shape)
    pieces = [
        replace(spec, shape=tuple(size for _, size in cell), offset=[at for at, _ in cell], file=0, key=str(number))
        for number, cell in enumerate(cells)
    ]
    return Item({"t": "array", "i": 0}, [replace(spec, shards=pieces)], [FileSpec("w.safetensors", 10**6, "0" * 32)])


@settings(max_examples=60)
@given(st.data())
def test_any_box_is_filled_from_any_grid(data):
    import torch

    shape = tuple(data.draw(st.lists(st.integers(1, 5), max_size=3)))
    dtype = data.draw(st.sampled_from(["uint8", "bfloat16", "float64", "complex128"]))
    whole = (1 + torch.arange(math.prod(shape))).reshape(shape).to(getattr(torch, dtype))
    item = sharded(dtype, shape, itertools.product(*(data.draw(spans(size)) for size in shape)))
    assert shards_fill(item.arrays[0])
    cell = [data.draw(st.sampled_from(data.draw(spans(size)))) for size in shape]
    offset, sizes = [at for at, _ in cell], [size for _, size in cell]

    part, plain = torch.zeros(sizes, dtype=whole.dtype), torch.zeros_like(whole)
    transposed = torch.zeros(shape[::-1], dtype=whole.dtype).permute(list(range(len(shape)))[::-1])
    for target in (shards.Region(part, offset), leaf_of(plain), leaf_of(transposed)):
        for shard, leaf in shards.stored(item, {0: target}):
            stream = leaf_of(box(whole, shard.offset, shard.shape)).tobytes()
            chunk = data.draw(st.integers(1, 9)) * whole.itemsize
            for start in range(0, stream.size, chunk):
                leaf.write(start, stream[start : start + chunk])
    assert_same([part, plain, transposed], [box(whole, offset, sizes), whole, whole])


@pytest.mark.parametrize(
    "cells", [[], [(0, 2)], [(0, 3), (2, 2)], [(0, 2), (2, 3)], [(0, 4), (0, 4)], [(-1, 1), (0, 4)], [(0, 1), (2, 2)]]
)
def test_shards_that_do_not_fill_their_tensor_are_damage(cells):
    contents = Manifest("run", 1, 1, 0.0, {"w": sharded("float32", (4,), [[cell] for cell in cells])})
    with pytest.raises(CorruptCheckpointError, match="shards"):
        manifest.loads(manifest.dumps(contents), "here")
