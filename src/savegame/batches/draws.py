"""Lets a sequence of calls be made again with the random numbers that it had the first time."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from savegame.batches.generators import Generators, States

MAX_BYTES = 32 << 20
_HEADER = struct.Struct("<QII")  # the number of the call, and the lengths of a generator's name and state


class DrawLog:
    """Training draws numbers between the calls, so the generators' states at the first call are not enough.

    A state is also noted when a later call draws from a generator that something else has moved since.
    """

    def __init__(self, generators: Generators, notes: bytes = b"") -> None:
        self.calls = 0
        self.notes = bytearray(notes)
        self._generators = generators
        self._left: States = {}  # each generator, as the calls left it

    @property
    def is_full(self) -> bool:
        return len(self.notes) >= MAX_BYTES

    def watch(self, generators: Generators) -> None:
        """Go on with these, which may include some that the calls have made."""
        self._generators = generators
        self._left = {**generators.read(), **self._left}

    @contextmanager
    def call(self, *, torch_only: bool = False) -> Iterator[None]:
        """Surround one call, and note the generators that others have drawn from since the last.

        `torch_only` promises that it draws from no other generators, which take longer to read.
        """
        before = self._generators.read(torch_only=torch_only)
        try:
            yield
        finally:
            for name, after in self._generators.read(torch_only=torch_only).items():
                if self.calls and after == before[name]:
                    continue
                if not self.calls or before[name] != self._left.get(name):
                    self._note(name, before[name])
                self._left[name] = after
            self.calls += 1

    def _note(self, name: str, state: bytes) -> None:
        if not self.is_full:
            self.notes += _HEADER.pack(self.calls, len(name.encode()), len(state)) + name.encode() + state

    def again(self) -> Iterator[None]:
        """Advance this before each call that is repeated. Nothing else may draw until the last, and `watch` follows."""
        offset = 0
        while True:
            while offset < len(self.notes):
                call, name_bytes, state_bytes = _HEADER.unpack_from(self.notes, offset)
                if call != self.calls:
                    break
                start = offset + _HEADER.size + name_bytes
                name, offset = self.notes[start - name_bytes : start].decode(), start + state_bytes
                self._generators.write({name: bytes(self.notes[start:offset])})
            self.calls += 1
            yield
