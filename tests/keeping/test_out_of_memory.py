"""A resume that runs out of memory stops. It does not go on from an older checkpoint, or advise a skip."""

import errno

import numpy as np
import pytest
import torch
import zstandard

import savegame
from savegame.format import tables
from savegame.saved import memory
from savegame.store import reader

ERRORS = [
    MemoryError(),
    torch.OutOfMemoryError("CUDA out of memory."),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 64 bytes."),
    RuntimeError("RESOURCE_EXHAUSTED: while trying to allocate 64 bytes."),
    OSError(errno.ENOMEM, "Cannot allocate memory"),
    zstandard.ZstdError("zstd decompress error: Allocation error : not enough memory"),
]


class Loader:
    def state_dict(self):
        return {"count": 1}

    def load_state_dict(self, state):
        pass


PLACES = [(memory, "allocate"), (tables, "decode"), (reader._Stream, "fill"), (Loader, "load_state_dict")]


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
@pytest.mark.parametrize(("owner", "name"), PLACES, ids=[name for _, name in PLACES])
def test_it_is_not_taken_for_damage(tmp_path, monkeypatch, owner, name, error):
    def start():
        return savegame.Checkpointer(tmp_path, {"made": made, "loader": Loader()})

    def fail_once(*arguments, **options):
        monkeypatch.undo()
        raise error

    made = {"rows": None}
    with start() as ckpt:
        for step in (1, 2):
            made["rows"] = np.ones(step)
            ckpt.save(step)
    made = {"rows": None}
    with start() as ckpt:
        monkeypatch.setattr(owner, name, fail_once)
        with pytest.raises(savegame.SavegameError, match="Free some memory") as caught:
            ckpt.resume()
        assert type(caught.value) is savegame.SavegameError and "skip" not in str(caught.value)
        with pytest.raises(savegame.SavegameError, match="restoring failed"):
            ckpt.save(3)
    with start() as ckpt:
        assert ckpt.resume() == 2
