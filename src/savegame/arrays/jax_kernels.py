"""The compiled functions that a snapshot runs on JAX's devices. Each takes arrays of one device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from savegame.arrays.leaf import BLOCK_BYTES

_STEPS = (0x9E3779B9, 0x7FEB352D)


@jax.jit
def copy_all(arrays: Sequence[Any]) -> list[Any]:
    return [jnp.copy(array) for array in arrays]


@partial(jax.jit, static_argnums=2)
def copy_box(array: Any, corner: Any, sizes: tuple[int, ...]) -> Any:
    return lax.dynamic_slice(array, list(corner), sizes)


@jax.jit
def fingerprints(array: Any) -> Any:
    """Return two 32-bit sums for each block: of `mix(word + (position + 1) * step)` over its words, with two steps.

    `mix`, the finaliser of MurmurHash3, is a bijection, so a change of one word always shows.
    """
    words = _words(array).reshape(-1)
    width = BLOCK_BYTES * words.size // (array.size * array.dtype.itemsize)
    blocks = jnp.pad(words, (0, -words.size % width)).reshape(-1, width)
    positions = jnp.arange(1, width + 1, dtype=jnp.uint32)[None]
    lanes = tuple(_mixed(blocks + positions * jnp.uint32(step)) for step in _STEPS)
    zeros = (jnp.uint32(0),) * len(_STEPS)
    return jnp.stack(lax.reduce(lanes, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (1,)))


def _words(array: Any) -> Any:
    """Return an array's bits as uint32: a word for each narrower element, and several for each wider one."""
    if array.dtype == jnp.bool_:
        return array.astype(jnp.uint32)
    if jnp.iscomplexobj(array):
        return _words(jnp.stack([array.real, array.imag], -1))
    bits = min(32, (jnp.iinfo if jnp.issubdtype(array.dtype, jnp.integer) else jnp.finfo)(array.dtype).bits)
    return lax.bitcast_convert_type(array, getattr(jnp, f"uint{bits}")).astype(jnp.uint32)


def _mixed(words: Any) -> Any:
    words = (words ^ (words >> 16)) * jnp.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * jnp.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


@jax.jit
def differ(before: Any, after: Any) -> Any:
    return (before != after).any(0)
