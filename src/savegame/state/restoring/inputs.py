"""Keeps a restore from writing to a mapped file that training only read.

A *want* is a saved array that the restore needs (`wants.py`). The *home* of a want is the memory in which it ends up.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from savegame.format.manifest import Gap
from savegame.state.census import probes
from savegame.state.restoring.wants import Want
from savegame.state.start.inputs import MappedMemory, SavedMaps

_OTHER_DATA = "maps the file %s, which training had only read. Its contents have changed since, and stay as they are"


def withdraw_offers(wants: Iterable[Want], maps: SavedMaps | None) -> None:
    """Keep an array that lay in no file from being read into one, as after `data = data[order]`."""
    memory = MappedMemory()
    for want in wants if maps is not None else ():
        stored = want.base or want
        if want.offers and (stored.item, stored.index) not in (maps or ()):
            want.offers = [offer for offer in want.offers if offer.fixed or not memory.file_of(offer.leaf)]


def spare(wants: Iterable[Want], maps: SavedMaps | None) -> Iterator[Gap]:
    """Mark the inputs as read, and yield a gap for each whose file has other contents now."""
    memory = MappedMemory()
    for want in wants if maps else ():
        digest = (maps or {}).get((want.item, want.index))
        if digest and want.home is not None and want.read_into is not None and (file := memory.file_of(want.home)):
            want.read_into, want.is_read = want.home, True
            if probes.digest(want.home) != digest:
                yield Gap(want.spec.name, _OTHER_DATA % file)
