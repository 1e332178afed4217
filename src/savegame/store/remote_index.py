"""A mirror's index: the one object that says which checkpoints it holds, their marks, and who may write.

Each change is a new object with the next number, which a conditional write gives to only one writer. The highest
number counts. docs/format.md is the specification.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

from savegame.errors import FormatVersionError
from savegame.format import envelope

FOLDER = "index"
LAYOUT = 2  # the first had no index
_NAME = re.compile(r"([0-9]{12})\.json")
_MANIFEST = re.compile(r"(step-[0-9]{1,19}-c[0-9]{1,18})(?:\.([0-9]{1,12})-[0-9a-f]{12})?\.json")
_OBJECT = re.compile(r"([0-9a-f]{32})(?:\.([0-9]{1,12}))?")
_MARK = re.compile(r"c[0-9]+-[0-9a-f]{12}\.[a-z]+")
Marks = dict[str, dict[str, str]]  # each checkpoint's marks by kind


@dataclass(frozen=True)
class Index:
    """One version of the index."""

    number: int
    generation: int  # uploads carry it in their names, and only what carries a lower one is ever deleted
    writer: str | None = None
    manifests: list[str] = field(default_factory=list)  # names in `manifests/`
    marks: Marks = field(default_factory=dict)


def key_of(number: int) -> str:
    return f"{FOLDER}/{number:012d}.json"


def number_in(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def manifest_name(checkpoint: str, manifest_hash: str, generation: int) -> str:
    """Return a manifest's name in the store, such as `step-000001000-c0003.7-3fa91c07b2d4.json`.

    It has the hash, since two machines may each make a checkpoint of one name.
    """
    return f"{checkpoint}.{generation}-{manifest_hash[:12]}.json"


def parse_manifest_name(name: str) -> tuple[str, int] | None:
    """Return the checkpoint's name and the generation, or None for a file that is not ours.

    The generation is 0 in the first layout.
    """
    match = _MANIFEST.fullmatch(name)
    return (match[1], int(match[2] or 0)) if match and name != GUARD else None


def object_name(hash: str, generation: int) -> str:
    return f"{hash}.{generation}"


def parse_object_name(name: str) -> tuple[str, int] | None:
    """Return the hash and the generation, which is 0 in the first layout. None for a file that is not ours."""
    match = _OBJECT.fullmatch(name)
    return (match[1], int(match[2] or 0)) if match else None


def is_mark_name(name: str) -> bool:
    """Return True for the name of a mark in the first layout, which has a file for each."""
    return _MARK.fullmatch(name) is not None


def _sealed(fields: dict[str, Any]) -> bytes:
    return envelope.seal(json.dumps(fields, separators=(",", ":")).encode())[0]


# To the first release a mirror with an index would look empty. This manifest makes it ask for an upgrade instead.
GUARD, GUARD_BYTES = "step-0-c0.json", _sealed({"format": "savegame", "version": 2})


def dumps(index: Index) -> bytes:
    return _sealed({"layout": LAYOUT, **vars(index)})


def loads(data: bytes, number: int, where: str) -> Index | None:
    """Parse an index, or return None if it is damaged."""
    if envelope.verified_hash(data) is None:
        return None
    try:
        raw = json.loads(data)
        if raw["layout"] > LAYOUT:
            raise FormatVersionError(
                f"{where} has layout {raw['layout']}, and this savegame reads up to {LAYOUT}. Upgrade savegame."
            )
        index = Index(number, raw["generation"], raw["writer"], list(raw["manifests"]), raw["marks"])
        valid = (
            type(index.generation) is int
            and 0 < index.generation <= number
            and all(map(parse_manifest_name, index.manifests))
            and all(type(text) is str for kinds in index.marks.values() for text in kinds.values())
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    return index if valid else None
