"""A JSON object that begins with the hash of all that follows. Manifests and a mirror's indexes are written so.

This is the same in every version, so that a newer file can be told from a damaged one.
"""

from __future__ import annotations

import re

import xxhash

_START = re.compile(rb'\{"hash":"([0-9a-f]{32})",')


def seal(text: bytes) -> tuple[bytes, str]:
    """Return the JSON object `text` with its hash as the first field, and that hash."""
    body = text[1:]
    digest = xxhash.xxh3_128_hexdigest(body)
    return b'{"hash":"%s",%s' % (digest.encode(), body), digest


def verified_hash(data: bytes) -> str | None:
    """Return the hash that `data` begins with, or None if the rest does not match it."""
    start = _START.match(data)
    if start is None:
        return None
    digest = start[1].decode()
    return digest if xxhash.xxh3_128_hexdigest(memoryview(data)[start.end() :]) == digest else None
