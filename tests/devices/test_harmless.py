"""A save leaves training its device memory, its graphs and its pinned pages."""

import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import savegame
from savegame.arrays import cuda, memory, torch_devices
from savegame.listeners import TorchFile
from savegame.snapshot.writer import Writer
from tests.devices.simulated import NAME, saves_apart
from tests.devices.test_snapshots import ROOMY, load, saved
from tests.support import assert_same

device_named = cuda.device  # which the simulated device replaces
PATHS = pytest.mark.parametrize("cap", [None, ROOMY, 0], ids=["default", "staged", "direct"])


@pytest.fixture
def disk(monkeypatch):
    """Each write waits for a `release`."""
    permits, write = threading.Semaphore(0), Writer.write
    monkeypatch.setattr(Writer, "write", lambda *arguments: permits.acquire(timeout=60) and write(*arguments))
    return permits


@pytest.mark.parametrize(("seconds", "is_staged"), [(600, False), (0.2, False), (0.1, True)])
def test_the_default_stages_only_a_save_that_would_stall_a_hundredth(tmp_path, device, monkeypatch, seconds, is_staged):
    saves_apart(monkeypatch, seconds)
    buffer = device.put(torch.randn(4 << 20))
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}) as ckpt:
        assert_same(load(saved(ckpt, 1), "buffer"), buffer)
        assert (device.most_in_slabs > buffer.nbytes, device.allocated() < 100_000) == (is_staged, True)


def test_the_default_takes_a_quarter_of_what_training_has_never_needed(tmp_path, device, monkeypatch):
    saves_apart(monkeypatch, 0.001)
    buffer = device.put(torch.randn(4 << 20))
    device.total, device.used_by_others, device.peak_gap = 160 << 20, 100 << 20, 30 << 20
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}) as ckpt:
        assert_same(load(saved(ckpt, 1), "buffer"), buffer)
    assert 4 << 20 < device.most_in_slabs <= 5 << 20


def test_a_full_device_gets_not_even_fingerprints(tmp_path, device, monkeypatch):
    saves_apart(monkeypatch, 0.001)
    buffer = device.put(torch.randn(4 << 20))
    assert device.backend.can_stage()
    device.peak_gap = device.total - (10 << 20)
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}) as ckpt:
        assert_same(load(saved(ckpt, 1), "buffer"), buffer)
        assert device.allocated() < 100 and device.most_in_slabs < 100_000


def test_the_first_step_after_the_write_frees_the_staged_copy(tmp_path, device, disk):
    buffer = device.put(torch.randn(1 << 20))
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, every=None, device_staging_bytes=ROOMY) as ckpt:
        ckpt.save(1)
        ckpt.step(1)
        assert device.slabs
        disk.release()
        deadline = time.monotonic() + 60
        while device.slabs and time.monotonic() < deadline:
            ckpt.step(1)
        assert not device.slabs
        assert_same(load(savegame.Run(tmp_path).latest, "buffer"), buffer)


@PATHS
def test_memory_that_training_frees_during_a_write_is_free(tmp_path, device, monkeypatch, disk, cap):
    monkeypatch.setattr(torch_devices, "name_of", lambda tensor: NAME if tensor.numel() >= 1 << 10 else "cpu")
    loop, net = {}, torch.nn.Linear(1024, 1024)
    with savegame.Checkpointer(tmp_path, {"loop": loop, "net": net}, device_staging_bytes=cap) as ckpt:
        ckpt.resume()
        loop.update(rollout=torch.randn(1 << 20), rows=[torch.randn(1 << 10) for _ in range(300)])
        ckpt.save(1)
        storages = [weakref.ref(one.untyped_storage()) for one in (loop["rollout"], loop["rows"][7], net.weight)]
        loop.clear()
        net.weight.data = net.weight.data.clone()  # as `net.cpu()` does
        gc.collect()
        alive = [one() is not None for one in storages]
        disk.release()
    assert alive == [False] * 3
    assert savegame.load(tmp_path, "net", device="cpu")["weight"].equal(net.weight)


@PATHS
def test_an_export_does_not_wait_for_the_device(tmp_path, device, cap):
    state, listeners = {"weights": device.put(torch.randn(100))}, [TorchFile("model.pt")]
    with savegame.Checkpointer(tmp_path, state, listeners=listeners, device_staging_bytes=cap) as ckpt:
        ckpt.resume()
        ckpt.save(1)
    assert torch.load(tmp_path / "model.pt")["weights"].equal(state["weights"]) and not device.faults


@pytest.mark.parametrize("name", ["bfloat16", "float16", "uint32", "complex32", "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_any_bits_of_any_dtype_are_copied_as_they_are(tmp_path, device, name):
    bits = torch.randint(256, (1 << 16,), dtype=torch.uint8)
    state = {"live": device.put(bits.view(getattr(torch, name)))}
    with savegame.Checkpointer(tmp_path, state, device_staging_bytes=ROOMY) as ckpt:
        assert load(saved(ckpt, 1), "live").view(torch.uint8).equal(bits) and device.batches


def test_the_threads_of_a_restore_make_one_backend(device, monkeypatch):
    monkeypatch.setattr(cuda, "_devices", {})
    monkeypatch.setattr(cuda, "Runtime", lambda name: time.sleep(0.02) or device)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(device_named, [NAME] * 4))) == 1


def test_a_fork_does_not_share_pinned_pages(device):
    with device.backend.scratch() as pinned:
        plain = memory.aligned(memory.PAGE_BYTES)
        pinned[0] = plain[0] = 1
        if not (child := os.fork()):
            os._exit(int(pinned[0]) + 2 * int(plain[0]))
        assert (os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), pinned[0]) == (2, 1)


def test_an_output_that_its_graph_has_overwritten_is_dead(tmp_path, monkeypatch):
    """As with `mode="reduce-overhead"`, after which every call that reaches the tensor's storage raises."""

    def unless_overwritten(method):
        def call(tensor):
            if tensor.shape == (7,):
                raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten")
            return method(tensor)

        return call

    for name in ("data_ptr", "untyped_storage"):
        monkeypatch.setattr(torch.Tensor, name, unless_overwritten(getattr(torch.Tensor, name)))

    def train(steps):
        monkeypatch.setattr("savegame.discovery.sequence._turns", {})
        weights, actor_loss = torch.zeros(2), None
        for step in (loop := savegame.resumable(range(steps), tmp_path, every=1)):
            weights += 1
            if step % 2 == 0:
                actor_loss = torch.ones(7)
            assert step or actor_loss is not None
        return weights.tolist(), loop.resumed

    train(2)
    weights, report = train(4)
    assert weights == [4, 4] and report.exact
