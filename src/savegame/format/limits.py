"""Bounds on what a checkpoint may declare. Writers keep to them, so readers can refuse anything past them."""

import os
from functools import cache

MANIFEST_BYTES = 128 << 20
HEADER_BYTES = 100_000_000  # the stock safetensors reader's own limit
DEPTH = 64  # of a tree of format 1 or 2
KEY_DEPTH = 10_000  # of the tuples in a key of a dict or a member of a set
DIMENSIONS = 32
ARRAY_BYTES = 1 << 44
PART_BYTES = 8 << 20
PATH_CHARS = 512
JSON_TOKENS = 10_000_000  # parsing takes up to about 90 bytes of memory for each, however short its text is
ROWS = 100_000_000  # of a stack of arrays, or of a column of format 1 or 2
VALUES = 1_000_000_000  # in one item, counting each place that holds one
COUNTER = (1 << 63) - 1  # the highest step or commit number
NODE_BYTES, CELL_BYTES = 64, 32  # about the least memory that reading takes for each
ROW_BYTES = 48  # about the least that a Python object in a list takes


def too_many_tokens(text: bytes) -> bool:
    """Return True if JSON text is too costly to parse. Punctuation inside strings counts too."""
    return len(text) > JSON_TOKENS and sum(map(text.count, (b",", b":", b"[", b"{"))) > JSON_TOKENS


@cache
def memory_bytes() -> int:
    """Return the size of this machine's memory. What needs more is refused, not left to the out-of-memory killer."""
    try:
        return max(0, os.sysconf("SC_PHYS_PAGES")) * os.sysconf("SC_PAGE_SIZE") or ARRAY_BYTES
    except (AttributeError, OSError, ValueError):
        return ARRAY_BYTES
