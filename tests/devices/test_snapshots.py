"""The CUDA backend's logic, on the simulated device."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import savegame
from savegame.arrays import cuda, fingerprint
from savegame.snapshot import audit, detectors
from tests.devices.simulated import Device, saves_apart
from tests.support import assert_same

ROOMY = "1GB"
PATHS = pytest.mark.parametrize("cap", [ROOMY, 0, "1MB"], ids=["on the device", "direct", "overflowing"])


def saved(ckpt, step):
    ckpt.save(step)
    ckpt.wait()
    return savegame.Run(ckpt.directory).latest


def load(checkpoint, item):
    return checkpoint.load(item, device="cpu")


def assortment(device):
    base = torch.randn(40, 60)
    kinds = (torch.bfloat16, torch.int64, torch.bool, torch.complex128, torch.float8_e4m3fn, torch.uint8)
    values = {str(kind): base.to(kind) for kind in kinds}
    values |= {"turned": base.clone().T, "strided": base.clone()[::3, 1::2], "scalar": torch.tensor(2.5)}
    values |= {"empty": torch.empty(0, 3), "conjugate": base.to(torch.complex64).add(1j).conj()}
    values |= {"parameter": torch.nn.Parameter(base.clone()), "large": torch.randn(700, 1001)}
    return {"on the host": torch.tensor(7.0), **{name: device.put(value) for name, value in values.items()}}


@PATHS
def test_a_save_holds_the_moment_of_the_call(tmp_path, device, cap):
    values = assortment(device)
    with savegame.Checkpointer(tmp_path, {"values": values}, device_staging_bytes=cap) as ckpt:
        device.bytes_to_host["stall"] = 0  # the start has read a scalar, which may be a setting
        for step in (1, 2, 3):
            expected = copy.deepcopy(values)
            expected["large"].add_(1), expected["turned"].add_(1), expected["on the host"].add_(1)
            for name in ("large", "turned", "on the host"):  # the last is a copy to the host that is still in flight
                device.launch(lambda name=name: values[name].add_(1))
            ckpt.save(step)
            values["large"].mul_(2), values["strided"].mul_(2), values["on the host"].mul_(2)
            ckpt.wait()
            expected["conjugate"] = expected["conjugate"].resolve_conj()
            assert_same(load(savegame.Run(tmp_path).latest, "values"), expected)
    assert (device.bytes_to_host["stall"] > 0) == (cap != ROOMY)
    assert (device.bytes_to_host["background"] > 0) == (cap != 0)


def test_a_state_dict_that_copies_sees_the_queued_work(tmp_path, device):
    class Cloning:
        value = device.put(torch.zeros(3))

        def state_dict(self):
            return {"value": self.value.tolist()}

        def load_state_dict(self, state):
            pass

    with savegame.Checkpointer(tmp_path, {"item": Cloning()}) as ckpt:
        device.launch(lambda: Cloning.value.add_(1))
        assert saved(ckpt, 1).load("item") == {"value": [1, 1, 1]}


def test_a_model_is_one_batch(tmp_path, device):
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(30)))  # one file, larger than a window
    for parameter in model.parameters():
        device.put(parameter)
    with savegame.Checkpointer(tmp_path, {"model": model}, device_staging_bytes=ROOMY) as ckpt:
        saved(ckpt, 1)
        batches = device.batches
        with torch.no_grad():
            model[29].bias.add_(1)
        assert_same(dict(load(saved(ckpt, 2), "model")), dict(model.state_dict()))
        assert device.batches == batches + 1
        saved(ckpt, 3)
        assert saved(ckpt, 4).stats["bytes_written"] < 100_000
    assert device.allocated() < 100


def test_a_device_that_is_full_or_refuses_to_pin_still_saves(tmp_path, device):
    assert device.backend.can_stage()
    device.used_by_others, device.refuses_to_pin = device.total, True
    buffer = device.put(torch.randn(1 << 20))
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, device_staging_bytes="1GB") as ckpt:
        assert_same(load(saved(ckpt, 1), "buffer"), buffer)


def test_a_failed_self_test_warns_and_saves_directly(tmp_path, device, caplog):
    device.garbles, buffer = True, device.put(torch.randn(1 << 20))
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, device_staging_bytes=ROOMY) as ckpt:
        for step in (1, 2):
            assert_same(load(saved(ckpt, step), "buffer"), buffer)
    assert caplog.text.count("failed their self-test") == 1


def test_a_copy_that_hangs_fails_one_save(tmp_path, device, monkeypatch):
    buffer = device.put(torch.randn(1 << 20))
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, device_staging_bytes=ROOMY) as ckpt:
        saved(ckpt, 1)
        monkeypatch.setattr(cuda, "READ_TIMEOUT_SECONDS", 0.01)
        device.hangs = True
        buffer += 1
        with pytest.raises(savegame.SaveFailedError, match="cuda:0"):
            saved(ckpt, 2)
        assert_same(load(saved(ckpt, 3), "buffer"), buffer)
        device.keep_all()  # the error's traceback holds device memory, which the garbage collector frees anywhere


def test_a_restore_goes_through_pinned_memory_after_queued_work(tmp_path, device):
    model, buffer = torch.nn.Linear(300, 300), device.put(torch.randn(1 << 20))
    device.put(model.weight), device.put(model.bias)
    expected = copy.deepcopy([model.state_dict(), buffer])
    with savegame.Checkpointer(tmp_path, {"model": model, "buffer": buffer}) as ckpt:
        saved(ckpt, 1)
        device.launch(lambda: (buffer.zero_(), model.weight.zero_()))
        ckpt.rollback(1)
    device.synchronize()
    assert_same([model.state_dict(), buffer], expected)
    assert device.unpinned_uploads == 0


@pytest.mark.parametrize("shape, axis", [((6400, 1024), 0), ((16, 400, 1024), 1)], ids=["time-major", "env-major"])
@pytest.mark.parametrize(("cap", "when", "never"), [(None, "stall", "background"), (ROOMY, "background", "stall")])
def test_only_what_changed_leaves_the_device(tmp_path, device, monkeypatch, shape, axis, cap, when, never):
    monkeypatch.setattr(audit, "AUDIT_BYTES", 1)
    saves_apart(monkeypatch, 600)
    buffer, rows = device.put(torch.randn(shape)), shape[axis] // 25
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, device_staging_bytes=cap) as ckpt:
        for step in range(1, 9):
            new = buffer.narrow(axis, step * rows, rows).normal_()
            before = device.bytes_to_host[when]
            checkpoint = saved(ckpt, step)
            assert_same(load(checkpoint, "buffer"), buffer)
        assert checkpoint.stats["bytes_written"] < 2 * new.nbytes
        assert device.bytes_to_host[when] - before < 3 * new.nbytes
    assert device.bytes_to_host[never] == 0


def test_frozen_weights_stay_on_the_device(tmp_path, device, monkeypatch):
    monkeypatch.setattr(detectors, "FINGERPRINT_FROM_BYTES", 1 << 20)
    model = torch.nn.Sequential(torch.nn.Linear(601, 601), torch.nn.Linear(601, 3)).requires_grad_(False)
    for parameter in model.parameters():
        device.put(parameter)
    with savegame.Checkpointer(tmp_path, {"model": model}, device_staging_bytes=ROOMY) as ckpt:
        for step in range(1, 7):
            saved(ckpt, step)
        for step, parameter in enumerate([model[0].weight, model[1].bias], 1):
            for later in range(5):
                before = device.bytes_to_host["background"]
                saved(ckpt, 10 * step + later)
            assert device.bytes_to_host["background"] == before
            parameter.view(-1)[-1] += 1
            assert_same(dict(load(saved(ckpt, 10 * step + 9), "model")), dict(model.state_dict()))


def test_the_audit_finds_a_blind_fingerprint(tmp_path, device, monkeypatch):
    monkeypatch.setattr(audit, "AUDIT_BYTES", 1)
    alerts, buffer = [], device.put(torch.randn(1 << 19))
    listener = type("Alerts", (), {"alert": lambda self, alert: alerts.append(alert.kind)})()
    assert device.backend.can_fingerprint()
    monkeypatch.setattr(device.backend, "_fill_prints", lambda words, out: out.zero_())
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, keep_last=None, listeners=[listener]) as ckpt:
        for step in (1, 2, 3):
            saved(ckpt, step)
        buffer[1 << 17] += 1  # in the second part
        saved(ckpt, 4)
        with pytest.raises(savegame.SaveFailedError, match="missed a change"):
            saved(ckpt, 5)
        for step in (6, 7):
            buffer[-step] += 1
            assert_same(load(saved(ckpt, step), "buffer"), buffer)
        ckpt.rollback(3)
        assert ckpt.resumed.exact
        ckpt.rollback(4)
        assert "suspect" in ckpt.resumed.inexact[0]
    assert alerts == ["fingerprint", "save_failed"]


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(2, 9), st.integers(8, 90), st.integers(1, 37)),
    dtype=st.sampled_from([torch.uint8, torch.float16, torch.float64]),
    layout=st.sampled_from(["plain", "turned", "shifted", "strided"]),
    cap=st.sampled_from([None, ROOMY]),
    data=st.data(),
)
def test_any_edit_of_any_layout_is_saved(tmp_path_factory, shape, dtype, layout, cap, data):
    envs, time, width = shape
    memory = torch.ones(2 * envs * time * width * 8 + 1, dtype=dtype)
    count = envs * time * width * 8
    buffer = {
        "plain": memory[:count].view(envs, time, -1),
        "turned": memory[:count].view(time, envs, -1).transpose(0, 1),
        "shifted": memory[1 : count + 1].view(envs, time, -1),
        "strided": memory[:-1:2].view(envs, time, -1),
    }[layout]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("savegame.snapshot.units.CUT_FROM_BYTES", 256)
        patch.setattr("savegame.snapshot.units.MIN_PART_BYTES", 4096)
        patch.setattr(audit, "FULL_AUDITS", 0), patch.setattr(audit, "AUDIT_BYTES", 1)
        Device(patch).put(memory)
        saves_apart(patch, 600)
        with savegame.Checkpointer(
            tmp_path_factory.mktemp("run"), {"buffer": buffer}, device_staging_bytes=cap
        ) as ckpt:
            for step in range(1, 8):
                at = [data.draw(st.sampled_from([0, size - 1]) | st.integers(0, size - 1)) for size in buffer.shape]
                buffer[(slice(None), at[1]) if step < 4 else tuple(at)] = step + 1
                assert_same(load(saved(ckpt, step), "buffer"), buffer)


def test_a_change_of_any_one_bit_changes_only_its_blocks_fingerprint():
    words, before, after = torch.zeros(1200, dtype=torch.int64), torch.empty(3).long(), torch.empty(3).long()
    fingerprint.with_torch(words, before)
    for bit in range(0, words.nbytes * 8, 61):
        words.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        fingerprint.with_torch(words, after)
        assert (before != after).nonzero().tolist() == [[bit // 8 // 4096]]
        before.copy_(after)


@PATHS
def test_a_list_of_episodes_that_shifts_is_linked_by_content(tmp_path, device, cap):
    torch.manual_seed(0)

    def episode():
        return device.put(torch.randn(int(torch.randint(50, 250, ())), 64))

    episodes = [episode() for _ in range(200)]
    with savegame.Checkpointer(tmp_path, {"episodes": episodes}, device_staging_bytes=cap) as ckpt:
        for step in range(3):
            episodes[:] = [*episodes[4:], *(episode() for _ in range(4))]
            expected = copy.deepcopy(episodes)
            ckpt.save(step)
            episodes[0].add_(1)
            ckpt.wait()
            latest = savegame.Run(tmp_path).latest
            assert_same(load(latest, "episodes"), expected)
    assert latest.stats["bytes_written"] < 3 * sum(one.nbytes for one in episodes[-4:])
