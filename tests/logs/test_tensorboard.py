"""TensorBoard's own readers read the events."""

import math

import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import savegame
from savegame.listeners import Logger
from savegame.listeners.logger import to_tensorboard
from tests.logs.support import steps


def train(run, stop, value=0, first=1):
    logger = Logger({"lr": 0.5}, tensorboard=True, summary=False)
    with savegame.Checkpointer(run, {"w": np.zeros(1)}, every=100, max_bytes=1, listeners=[logger]) as ckpt:
        for i in range(ckpt.resume(), stop):
            logger.log({"loss": value + i / 4, "phase": "warm", "big": 1e300}, i + first)
            ckpt.step(i + 1)
            ckpt.wait()


@pytest.mark.parametrize("first", [0, 1])
def test_a_resumed_run_is_one_curve(tmp_path, first):
    for stop, value in ((50, 7), (130, 0), (120, 9), (200, 1000)):
        train(tmp_path, stop, value, first)
    folder = str(tmp_path / "logs/tensorboard")
    reader = event_accumulator.EventAccumulator(folder, size_guidance={"scalars": 0}).Reload()
    expected = [(i + first, (0 if i < 100 else 1000) + i / 4) for i in range(200)]
    assert [(event.step, event.value) for event in reader.Scalars("train/loss")] == expected
    assert reader.Scalars("train/big")[0].value == math.inf
    for name in ("stall_seconds", "write_seconds", "bytes_written"):
        assert [(event.step, event.value > 0) for event in reader.Scalars(f"save/{name}")] == [(100, True), (200, True)]

    served = plugin_event_accumulator.EventAccumulator(folder, tensor_size_guidance={"scalars": 0}).Reload()
    assert [event.step for event in served.Tensors("train/loss")] == list(range(first, 200 + first))
    assert set(served.PluginTagToContent("text")) == {"config", "train/phase", "alert/disk_budget"}
    assert b'"lr": 0.5' in served.Tensors("config")[-1].tensor_proto.string_val[0]


def test_a_failing_back_end_warns_once_and_the_local_history_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(to_tensorboard.TensorBoard, "row", lambda *_: 1 / 0)
    train(tmp_path, 100)
    assert caplog.text.count("Logging to TensorBoard failed") == 1
    assert steps(tmp_path, "train/loss") == list(range(1, 101))
