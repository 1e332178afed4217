"""Reads from a generator which seed it was given."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from savegame.state.objects import generators

_TOP = np.uint32(1 << 31)
_MOST_BLOCKS = 128  # of 624 words each. A Mersenne Twister that has given more no longer tells its seed.


def seed_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return python_seed(generator)
    if isinstance(generator, np.random.RandomState):
        return numpy_seed(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return (generators.state_of(generator)["seeds"] or {}).get("entropy")
    return generator.initial_seed()


def numpy_seed(state: Any) -> int | None:
    """Return the seed that NumPy's global generator was given, if it can be found.

    `np.random.seed` makes each word from the one before it, and the first word is the seed.
    """

    def seed_in(words: np.ndarray) -> int | None:
        if not np.array_equal(words[2:5], _scrambled(words[1:4], 1812433253) + np.arange(2, 5, dtype=np.uint32)):
            return None
        mixed = (int(words[1]) - 1) * pow(1812433253, -1, 1 << 32) % (1 << 32)
        return mixed ^ (mixed >> 30)

    return _search(state["state"]["key"], seed_in) if state["bit_generator"] == "MT19937" else None


def python_seed(source: Any) -> int | None:
    """Return the seed that a generator of Python's was given, if it can be found.

    `random.seed` adds the seed to each word of a fixed block, and then mixes the words once more.
    """
    fixed = np.random.RandomState(19650218).get_state(legacy=False)["state"]["key"]

    def seed_in(words: np.ndarray) -> int | None:
        unmixed = (words[4:8] + np.arange(4, 8, dtype=np.uint32)) ^ _scrambled(words[3:7], 1566083941)
        added = unmixed[1:] - (fixed[5:8] ^ _scrambled(unmixed[:-1], 1664525))
        return int(added[0]) if added[0] == added[1] == added[2] else None

    return _search(generators.python_state(source)["words"][:624], seed_in)


def _scrambled(words: np.ndarray, factor: int) -> np.ndarray:
    scrambled: np.ndarray = (words ^ (words >> 30)) * np.uint32(factor)
    return scrambled


def _search(words: np.ndarray, seed_in: Callable[[np.ndarray], int | None]) -> int | None:
    """Go back through the blocks of a Mersenne Twister to the one that seeding made, and return its seed."""
    for _ in range(_MOST_BLOCKS):
        if (seed := seed_in(words)) is not None or words[0] == _TOP:  # which marks the system's seeding
            return seed
        words = _block_before(words)
    return None


def _block_before(words: np.ndarray) -> np.ndarray:
    """Undo the twist, whose word i is word i + 397 mixed with the top bit of word i and the rest of word i + 1."""
    before = np.zeros(625, np.uint32)
    for first, end, partners in (227, 624, words[:397]), (0, 227, before[397:624]):
        joined = _unmixed(words[first:end] ^ partners)
        before[first:end] |= joined & _TOP
        before[first + 1 : end + 1] |= joined & ~_TOP
    before[:1] |= _unmixed(before[623:624] ^ before[396:397]) & ~_TOP  # the last word was made from the new first
    return before[:624]


def _unmixed(mixed: np.ndarray) -> np.ndarray:
    odd = mixed >> 31
    joined: np.ndarray = ((mixed ^ odd * np.uint32(0x9908B0DF)) << 1) | odd
    return joined
