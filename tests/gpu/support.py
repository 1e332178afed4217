"""New processes, kills, and small things to save."""

import logging
import multiprocessing
import os
import pickle
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from torch import nn

import savegame
from tests.gpu.device import CUDA, DEVICE

# CUDA does not survive a fork. A rehearsal forks a server that has done the imports, which is much quicker.
_PROCESSES = multiprocessing.get_context("spawn" if CUDA else "forkserver")
_PROCESSES.set_forkserver_preload(["pytest", "torch._dynamo", "torch._inductor.config", "savegame.checkpointer"])

KILLED = -signal.SIGKILL


def _child(result, function, arguments):
    signal.alarm(280)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    result.write_bytes(pickle.dumps(function(*arguments)))


def in_new_process(function, *arguments, exitcode=0):
    """Returns what the function does. It starts seeded, and with CUDA not yet initialised."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result"
        process = _PROCESSES.Process(target=_child, args=(result, function, arguments))
        process.start()
        process.join()
        assert process.exitcode == exitcode, f"{function.__name__} ended with {process.exitcode}; see its stderr"
        return None if exitcode else pickle.loads(result.read_bytes())


def kill_after_saves(checkpointer):
    checkpointer.wait()  # so that the test knows which checkpoint is the last
    os.kill(os.getpid(), signal.SIGKILL)


def digest(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return xxhash.xxh3_64_hexdigest(plain.reshape(-1).view(torch.uint8).numpy() if plain.numel() else b"")


def digests(tensors):
    return {name: digest(tensor) for name, tensor in tensors.items()}


@dataclass
class Outcome:
    digests: dict
    resumed_at: int | None
    exact: bool
    report: str

    @classmethod
    def of(cls, tensors, resumed):
        return cls(digests(tensors), resumed and resumed.step, resumed is None or resumed.exact, str(resumed))


def straight_and_resumed(training, folder, *arguments):
    """The outcomes of `training(directory, kill, *arguments)` left alone, and killed once and started again."""
    straight = in_new_process(training, folder / "straight", False, *arguments)
    in_new_process(training, folder / "killed", True, *arguments, exitcode=KILLED)
    last = savegame.Run(folder / "killed").latest
    resumed = in_new_process(training, folder / "killed", False, *arguments)
    assert 0 < last.step == resumed.resumed_at < savegame.Run(folder / "killed").latest.step
    return straight, resumed


def assert_resumes_exactly(training, folder, *arguments):
    straight, resumed = straight_and_resumed(training, folder, *arguments)
    if resumed.digests != straight.digests:
        again = in_new_process(training, folder / "again", False, *arguments)
        assert again.digests == straight.digests, "the loop itself is not deterministic"
    assert resumed.digests == straight.digests, resumed.report
    assert resumed.exact, resumed.report


def train(directory, kill, state, advance, weights):
    """24 steps with a save at every third. The kill comes one step after a save. `weights()` is what must agree."""
    with savegame.Checkpointer(directory, state, every=3, total=24) as ckpt:
        for step in range(ckpt.resume(), 24):
            advance(step)
            ckpt.step(step + 1)
            if kill and step + 1 == 13:
                kill_after_saves(ckpt)
    return Outcome.of(weights(), ckpt.resumed)


def mlp(device=DEVICE):
    return nn.Sequential(nn.Linear(32, 256), nn.Dropout(0.1), nn.ReLU(), nn.Linear(256, 4)).to(device)


def noise(*shape):
    return torch.randn(shape, device=DEVICE)


def descend(optimizer, output):
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()


def saved(directory, state, before=lambda step: None, rounds=3, **options):
    """Saves `rounds` times, each right after `before(step)`, and returns what the last checkpoint holds."""
    with savegame.Checkpointer(directory, state, every=None, **options) as ckpt:
        ckpt.resume()
        for step in range(1, rounds + 1):
            before(step)
            ckpt.save(step)
            ckpt.wait()
    return savegame.Run(directory).latest.load()


def resume(directory, state, **options):
    with savegame.Checkpointer(directory, state, every=None, **options) as ckpt:
        ckpt.resume(required=True)
    return ckpt.resumed


def warnings_in(caplog):
    """A device path that fails its self-test only warns, and the direct path would then pass a test in its place."""
    return [one.getMessage() for one in caplog.records if one.name == "savegame" and one.levelno >= logging.WARNING]
