"""File and folder names. Users' names are text: they inspire a file's name and never become a path."""

from __future__ import annotations

import re
from functools import lru_cache

from savegame.format import limits

MANIFEST = "manifest.json"
_STEM_CHARS = 60
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d|manifest|rank-\d+)(\.|$)", re.IGNORECASE)
# Windows takes some names for devices, and drops a dot at the end.
_SEGMENT = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))\w[\w.~-]*(?<!\.)", re.ASCII | re.IGNORECASE)
_FOLDER = re.compile(r"step-(\d{1,19})-c(\d{1,18})", re.ASCII)


def folder_name(step: int, commit: int) -> str:
    return f"step-{step:09d}-c{commit:04d}"


def commit_in(folder: str) -> int | None:
    """Return the commit number in a name that `folder_name` gave, and None for any other name."""
    match = _FOLDER.fullmatch(folder)
    return int(match[2]) if match else None


def is_safe(path: str) -> bool:
    """Return True if a path from a manifest stays inside its folder on every system."""
    return len(path) <= limits.PATH_CHARS and all(map(_SEGMENT.fullmatch, path.split("/")))


def printable(text: str, *, keep: str = "") -> str:
    """Return text for a terminal. Control characters other than `keep` become escapes, and so are never obeyed."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


@lru_cache(maxsize=4096)
def _stem(name: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[-_STEM_CHARS:].strip(".-") or "data"
    stem = re.sub(r"(?i)\.(?=safetensors)|-(?=\d{5})", "_", stem)
    return f"_{stem}" if _RESERVED.match(stem) else stem


class Stems:
    """A supply of file stems that differ even where case is ignored, and that no suffix can make collide."""

    def __init__(self) -> None:
        self._used: dict[str, int] = {}

    def take(self, name: str) -> str:
        """Return an unused stem that resembles `name`: "policy", and then "policy~2"."""
        stem = _stem(name)
        count = self._used[stem.lower()] = self._used.get(stem.lower(), 0) + 1
        return stem if count == 1 else f"{stem}~{count}"


class TakenNames:
    """The names in use at the top of one checkpoint's folder, or of one rank's folder in it."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.files = Stems()
        self.folders = Stems()
