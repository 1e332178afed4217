"""Of a buffer on the device, all that changed is written, and little else."""

import sys

import pytest
import torch

import savegame
from tests.gpu.device import CUDA, DEVICE
from tests.gpu.support import digest, in_new_process, noise, resume, warnings_in

ENVS, TIMES, FEATURES = 64, 8192 if CUDA else 2048, 64  # 134 MB, or 34
NEW = TIMES // 25


def files_of(checkpoint):
    """Sizes by inode. A file that is as it was in the checkpoint before is a link to that."""
    return {path.stat().st_ino: path.stat().st_size for path in checkpoint.path.rglob("*") if path.is_file()}


def written_over_changed(directory, axis, hint, where=DEVICE):
    """The worst of the last three of nine saves, in which the cursor wraps round. Every checkpoint must be right."""
    buffer = torch.randn((ENVS, TIMES, FEATURES) if axis else (TIMES, ENVS, FEATURES), device=where)
    run, written, ratios, before = savegame.Run(directory), 2 * TIMES - 7 * NEW - 5, [], {}
    item = savegame.Ring({"data": buffer}, written=lambda: written, axis=axis) if hint else {"data": buffer}
    with savegame.Checkpointer(directory, {"buffer": item}, every=None) as ckpt:
        ckpt.resume()
        for step in range(1, 10):
            times = torch.arange(written, written + NEW, device=where) % TIMES
            new = torch.randn_like(buffer.narrow(axis, 0, NEW))
            buffer.index_copy_(axis, times, new)
            written += NEW
            ckpt.save(step)
            ckpt.wait()
            assert digest(run.latest.load("buffer")["data"]) == digest(buffer)
            files = files_of(run.latest)
            ratios.append(sum(size for inode, size in files.items() if inode not in before) / new.nbytes)
            before = files
    run.latest.verify()
    expected = digest(buffer)
    buffer.zero_()
    resume(directory, {"buffer": item})
    assert digest(buffer) == expected
    return max(ratios[-3:])


@pytest.mark.parametrize("hint", [False, True], ids=["no_hint", "ring"])
@pytest.mark.parametrize("axis", [0, 1], ids=["time_major", "env_major"])
def test_a_buffer_is_saved_incrementally(tmp_path, caplog, axis, hint):
    assert written_over_changed(tmp_path, axis, hint) <= 3
    assert not warnings_in(caplog)


def test_an_env_major_buffer_on_the_host_is_too(tmp_path):
    assert written_over_changed(tmp_path, 1, False, "cpu") <= 3


def without_triton(directory):
    sys.modules["triton"] = None
    return written_over_changed(directory, 1, False)


def test_it_needs_no_triton(tmp_path):
    assert in_new_process(without_triton, tmp_path) <= 3


def test_the_smallest_changes_are_found(tmp_path, path_options, caplog):
    """Among them those that a sum of the words, or a comparison of the floats, would miss."""
    buffer = noise(4099, 1023)  # no multiple of any block
    words = buffer.view(-1).view(torch.int32)
    buffer[7, 7] = 0.0
    changes = {
        "the first bit": lambda: words[:1].bitwise_xor_(1),
        "the last byte": lambda: words[-1:].bitwise_xor_(1 << 30),
        "the sign of a zero": lambda: buffer[7, 7].neg_(),
        "two signs": lambda: buffer[2000, 1:5:2].neg_(),
        "one up and one down": lambda: (words[5000:5001].add_(1), words[5002:5003].sub_(1)),
        "two neighbours swapped": lambda: words[9000:9004].copy_(words[9000:9004].roll(2)),
        "two blocks swapped": lambda: words[:2048].copy_(words[:2048].roll(1024)),
    }
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, every=None, **path_options) as ckpt:
        for step in range(ckpt.resume(), 5):  # past the first saves, which check everything
            ckpt.save(step)
        for step, (name, change) in enumerate(changes.items(), 5):
            change()
            ckpt.save(step)
            ckpt.wait()
            assert digest(savegame.Run(tmp_path).latest.load("buffer")) == digest(buffer), name
    assert not warnings_in(caplog)
