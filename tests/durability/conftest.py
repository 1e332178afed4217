import os
from functools import partial
from types import SimpleNamespace

import pytest

from savegame.snapshot import audit, units
from savegame.store import durable, fs, parallel
from tests.durability.workload import PART_BYTES

OPERATIONS = (
    *("create", "set_direct", "write", "fsync", "close", "sync_directory", "link", "rename", "exchange"),
    *("mkdir", "unlink", "rmdir", "scan", "stat", "open_read", "open_lock", "try_lock"),
)


class Seam:
    """Sends every file operation to `hook(name, perform, *arguments)`. Syncs and pauses take no time."""

    def __init__(self, monkeypatch):
        self.hook = None
        self.pauses = []
        for name in OPERATIONS:
            real = {"fsync": os.fstat, "sync_directory": os.stat}.get(name) or getattr(fs, name)
            monkeypatch.setattr(fs, name, partial(self._call, name, real))
        monkeypatch.setattr(durable, "time", SimpleNamespace(sleep=self.pauses.append))

    def _call(self, name, real, /, *arguments, **options):
        perform = partial(real, **options)
        return perform(*arguments) if self.hook is None else self.hook(name, perform, *arguments)

    def refuse(self, code, *names, when=lambda *arguments: True):
        """From now on these operations fail with this error number."""

        def hook(name, perform, *arguments):
            if name in names and when(*arguments):
                raise OSError(code, os.strerror(code))
            return perform(*arguments)

        self.hook = hook


@pytest.fixture
def seam(monkeypatch):
    monkeypatch.setattr(units, "CUT_FROM_BYTES", 2 * PART_BYTES)
    monkeypatch.setattr(units, "MIN_PART_BYTES", PART_BYTES)
    # A Ring is trusted from the second save on, so an audit cannot make up for rows that a save has missed.
    monkeypatch.setattr(audit, "FULL_AUDITS", 1)
    monkeypatch.setattr(audit, "AUDIT_BYTES", 1)
    for name in ("IO_THREADS", "SLOW_IO_THREADS", "SLOW_CALL_THREADS"):
        monkeypatch.setattr(parallel, name, 1)  # so that operations come in the same order every time
    monkeypatch.setattr(durable, "_said", set())
    return Seam(monkeypatch)


@pytest.fixture(autouse=True)
def spoiled_arrays_are_no_new_data(monkeypatch):
    monkeypatch.setattr("savegame.loop.files.data.report_replaced", lambda *arguments: None)
