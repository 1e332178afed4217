"""A checkpoint holds what the device held at the call, whatever else the device is doing."""

import threading
from types import SimpleNamespace

import pytest
import torch

import savegame
from tests.gpu import device
from tests.gpu.device import CUDA, DEVICE, another_stream, graphed, keep_busy
from tests.gpu.support import descend, digest, digests, in_new_process, mlp, noise, resume, saved, warnings_in

MIB = 1 << 20
LARGE = (1024 if CUDA else 16) * MIB // 4  # floats, enough that writing them takes a while


def test_a_write_that_is_queued_on_another_stream_is_saved(tmp_path, path_options):
    live = torch.zeros(1 << 22, device=DEVICE)
    device.backend.synchronize()

    def before(step):
        with another_stream():
            keep_busy()
            live.fill_(step)

    assert saved(tmp_path, {"live": live}, before, **path_options)["live"].unique().tolist() == [3]


@pytest.mark.parametrize("form", ["tensor", "numpy"])
@pytest.mark.parametrize("alone", [False, True], ids=["beside_a_module", "alone"])
def test_a_copy_to_the_host_that_is_in_flight_is_saved(tmp_path, form, alone):
    host, source = torch.zeros(1 << 22, pin_memory=CUDA), torch.zeros(1 << 22, device=DEVICE)
    state = {"host": host if form == "tensor" else host.numpy(), **({} if alone else {"net": mlp()})}

    def before(step):
        keep_busy()
        host.copy_(source.fill_(step), non_blocking=True)

    assert torch.as_tensor(saved(tmp_path, state, before)["host"]).unique().tolist() == [3]


def test_a_write_right_after_the_save_is_not_saved(tmp_path, path_options, caplog):
    live = noise(LARGE // 4)
    with savegame.Checkpointer(tmp_path, {"live": live}, every=None, **path_options) as ckpt:
        ckpt.resume()
        for step in (1, 2):
            expected = digest(live)
            ckpt.save(step)
            with another_stream():
                live.add_(1)
            ckpt.wait()
            device.backend.synchronize()
            assert digest(savegame.Run(tmp_path).latest.load("live")) == expected
    assert not warnings_in(caplog)


def test_a_restore_is_in_place_and_comes_after_queued_work(tmp_path):
    live = noise(LARGE // 4)
    expected, address, state = digest(live), live.data_ptr(), {"live": live}
    saved(tmp_path, state, rounds=1)
    with savegame.Checkpointer(tmp_path, state, every=None) as ckpt:
        with another_stream():
            keep_busy()
            live.zero_()
        ckpt.resume()
        with another_stream():
            assert digest(live) == expected
    device.backend.synchronize()
    assert (digest(live), live.data_ptr()) == (expected, address)


def test_dtypes_and_strides_with_little_host_memory(tmp_path, path_options, caplog):
    base = noise(2048, 1024)
    dtypes = ("bfloat16", "float16", "float64", "int8", "bool", "complex64", "float8_e4m3fn")
    live = {name: base.to(getattr(torch, name)) for name in dtypes}
    live |= {"transposed": base.clone().T, "strided": base.clone()[::3, 5:], "scalar": noise(), "empty": noise(0, 3)}
    live["unaligned"] = torch.randint(256, (3 * MIB + 2,), dtype=torch.uint8, device=DEVICE)[1:]
    expected = digests(live)
    saved(tmp_path, {"live": live}, staging_bytes="16MB", **path_options)
    for tensor in live.values():
        tensor.copy_(torch.zeros(tensor.shape, device=DEVICE).to(tensor.dtype))
    resume(tmp_path, {"live": live}, **path_options)
    assert digests(live) == expected
    loaded = savegame.Run(tmp_path).latest.load("live", device=DEVICE)
    assert digests(loaded) == expected
    assert {tensor.device.type for tensor in (*live.values(), *loaded.values())} == {DEVICE}
    assert ["live.scalar: 0.0 ->" in text for text in warnings_in(caplog)] == [True]  # zeroing it was an edit


def extra_device_memory(directory, options):
    """The most that the process takes beyond 64 MiB of state, during a save and after its write."""
    live, during, after = {str(index): noise(MIB) for index in range(16)}, [], []
    with savegame.Checkpointer(directory, {"live": live}, **options) as ckpt:
        for step in range(7):
            torch._foreach_add_(list(live.values()), 1)
            ckpt.save(step)
            during.append(device.staged_bytes())
            ckpt.wait()
            after.append(device.staged_bytes())
    assert digests(savegame.load(directory, "live")) == digests(live)
    return max(during), max(after)


@pytest.mark.parametrize("cap", [0, 16 * MIB, 128 * MIB])
def test_device_staging_bytes_caps_the_extra_memory_which_is_given_back(tmp_path, cap):
    during, after = in_new_process(extra_device_memory, tmp_path, {"device_staging_bytes": cap})
    assert during <= cap and after == 0
    assert during >= min(cap // 2, 64 * MIB) or not CUDA


def save_with_no_room_for_a_copy(directory):
    device.limit_memory(6 * LARGE)
    live = noise(LARGE)  # two thirds of that

    def train(step):
        live.add_(noise(LARGE // 8)[0])  # what training needs besides

    assert digest(saved(directory, {"live": live}, train)["live"]) == digest(live)


def test_the_default_does_not_run_training_out_of_memory(tmp_path):
    in_new_process(save_with_no_room_for_a_copy, tmp_path)


def capture_during_a_write(directory):
    net, live = mlp(), noise(LARGE)
    optimizer, expected = torch.optim.Adam(net.parameters(), capturable=CUDA), digest(live)
    batch = noise(64, 32)
    descend(optimizer, net(batch))  # so that the warm-up below is short
    written = threading.Event()
    listener = SimpleNamespace(committed=lambda checkpoint: written.set())
    with savegame.Checkpointer(directory, {"live": live}, listeners=[listener], device_staging_bytes="8GB") as ckpt:
        ckpt.resume()
        ckpt.save(1)
        replay = graphed(lambda: descend(optimizer, net(batch)), while_capturing=lambda: written.wait(120))
        assert written.is_set(), "the write made no progress during the capture"
        before = digests(net.state_dict())
        replay()
    assert digests(net.state_dict()) != before
    assert digest(savegame.Run(directory).latest.load("live")) == expected


def test_a_graph_is_captured_while_a_save_is_written(tmp_path):
    in_new_process(capture_during_a_write, tmp_path)


def save_where_pinning_is_refused(directory, options):
    real_runtime = torch.cuda.cudart

    class Refusing:
        """The refusal is CUDA's own, so that it leaves its error behind as a real one does."""

        def __getattr__(self, name):
            return getattr(real_runtime(), name)

        def cudaHostRegister(self, address, size, flags):
            return real_runtime().cudaHostRegister(0, 0, flags)

    torch.cuda.cudart = Refusing
    live = noise(1 << 22)
    assert digest(saved(directory, {"live": live}, lambda step: live.add_(1), **options)["live"]) == digest(live)
    expected = digest(live)
    resume(directory, {"live": live.zero_()}, **options)
    assert digest(live * 1) == expected


def test_a_refusal_to_pin_memory_leaves_no_error_for_the_next_kernel(tmp_path, path_options):
    in_new_process(save_where_pinning_is_refused, tmp_path, path_options)


def fork_loaders_between_saves(directory):
    live = noise(1 << 22)

    def before(step):
        live.add_(1)
        loader = torch.utils.data.DataLoader(range(64), 8, num_workers=2, multiprocessing_context="fork")
        assert sum(map(len, loader)) == 64

    assert digest(saved(directory, {"live": live}, before)["live"]) == digest(live)


def test_loader_workers_are_forked_after_a_save(tmp_path):
    in_new_process(fork_loaders_between_saves, tmp_path)


def resume_without_a_gpu(directory):
    assert not torch.cuda.is_available()
    net = mlp("cpu")
    return resume(directory, {"net": net}).exact, digests(net.state_dict())


def test_a_machine_without_a_gpu_resumes_and_says_that_it_is_inexact(tmp_path, monkeypatch):
    net = mlp()
    saved(tmp_path, {"net": net}, rounds=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert in_new_process(resume_without_a_gpu, tmp_path) == (not CUDA, digests(net.state_dict()))
