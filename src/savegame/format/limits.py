"""Bounds on what a checkpoint may declare. Writers keep to them, so readers can refuse anything past them."""

MANIFEST_BYTES = 128 << 20
HEADER_BYTES = 100_000_000  # the stock safetensors reader's own limit
DEPTH = 64
DIMENSIONS = 32
ARRAY_BYTES = 1 << 44
PART_BYTES = 8 << 20
PATH_CHARS = 512
