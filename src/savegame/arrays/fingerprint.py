"""A 64-bit fingerprint for each block of a tensor, computed where the tensor lies.

It is the wrapping sum of `mix(word + (position + 1) * STEP)` over the block's 64-bit words. `mix`, the finaliser of
SplitMix64, is a bijection: a change of one word always shows, and any other escapes with a chance of about 2**-64.
"""

from __future__ import annotations

from typing import Any

from savegame.arrays.leaf import BLOCK_BYTES
from savegame.arrays.torch_devices import import_torch

BLOCK_WORDS = BLOCK_BYTES // 8
_STEP, _FIRST, _SECOND = (word - 2**64 for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_CHUNK_BLOCKS = 8192  # bounds the temporaries, at twice 32 MiB


def with_torch(words: Any, out: Any) -> None:
    """Fill `out`, which has an int64 for each block that the flat int64 tensor `words` begins."""
    torch = import_torch()
    keys = torch.arange(1, BLOCK_WORDS + 1, device=words.device) * _STEP
    whole = len(words) // BLOCK_WORDS
    blocks = words[: whole * BLOCK_WORDS].view(whole, BLOCK_WORDS)
    for start in range(0, whole, _CHUNK_BLOCKS):
        stop = min(whole, start + _CHUNK_BLOCKS)
        out[start:stop] = _mixed(blocks[start:stop] + keys).sum(1)
    if rest := len(words) - whole * BLOCK_WORDS:
        out[whole] = _mixed(words[-rest:] + keys[:rest]).sum()


def _mixed(values: Any) -> Any:
    return _folded(_folded(_folded(values, 30).mul_(_FIRST), 27).mul_(_SECOND), 31)


def _folded(values: Any, bits: int) -> Any:
    """Compute `values ^ (values >> bits)` in place, with the shift of an unsigned number."""
    return values.bitwise_xor_((values >> bits).bitwise_and_((1 << 64 - bits) - 1))


def with_triton(words: Any, out: Any) -> None:
    """Fill `out` as `with_torch` does, in one pass over the memory."""
    from savegame.arrays.fingerprint_kernel import kernel

    kernel[(len(out),)](words, out, len(words), BLOCK_WORDS)
