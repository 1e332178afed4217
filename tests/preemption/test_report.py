import logging
import re
import time

import numpy as np
import torch

import savegame
from savegame.loop import pipeline
from savegame.loop.environment import describe_environment
from tests.support import flip_bit


def resume(directory, state, caplog, **options):
    caplog.clear()
    with caplog.at_level(logging.INFO, "savegame"), savegame.Checkpointer(directory, state) as ckpt:
        ckpt.resume(**options)
    (entry,) = (record for record in caplog.records if record.getMessage().startswith("Resumed"))
    return ckpt.resumed, entry


def test_an_ordinary_resume_is_one_short_entry(tmp_path, caplog, monkeypatch):
    state = {"weights": np.ones(3), "progress": {"episodes": 2}}
    earlier = time.time() - 3 * 3600
    with monkeypatch.context() as patch, savegame.Checkpointer(tmp_path, state) as ckpt:
        patch.setattr(time, "time", lambda: earlier)
        ckpt.save(40)
    report, entry = resume(tmp_path, state, caplog)
    assert (report.exact, report.changed, entry.levelname) == (True, {}, "INFO")
    first, second = entry.getMessage().splitlines()
    assert re.fullmatch(
        rf"Resumed step 40 exactly from {re.escape(str(report.checkpoint.path))}, saved 3\D.* ago", first
    )
    assert second.split() == ["items", "weights,", "progress"]


def test_what_differs_since_the_save_is_a_warning(tmp_path, caplog, monkeypatch):
    state, now = {"weights": np.ones(3)}, describe_environment()
    then = {**now, "numpy": "1.0.0", "torch threads": 999}
    with monkeypatch.context() as patch, savegame.Checkpointer(tmp_path, state) as ckpt:
        patch.setattr(pipeline, "describe_environment", lambda: dict(then))
        ckpt.save(1)
    report, entry = resume(tmp_path, state, caplog)
    assert report.changed == {name: (then[name], now[name]) for name in ("numpy", "torch threads")}
    assert entry.levelname == "WARNING"
    assert f"numpy: 1.0.0 -> {np.__version__}" in entry.getMessage()


def test_everything_that_a_resume_did_is_in_the_entry(tmp_path, caplog):
    def build(lr):
        net = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(net.parameters(), lr)
        return {"net": net, "optimizer": optimizer, "robot": savegame.inexact({"x": 1}), "replay": np.ones(4)}

    state = build(0.1)
    with savegame.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(1)
        state["net"].bias.data += 1
        ckpt.save(2)
    flip_bit(savegame.Run(tmp_path).latest.path / "net.safetensors")
    _, entry = resume(tmp_path, {**build(0.5), "ema": {}}, caplog, skip=["replay"], allow_new=["ema"])
    first, *rows = entry.getMessage().splitlines()
    sections = {row[:15].strip(): row[15:] for row in rows}
    assert first.startswith("Resumed step 1 inexactly")
    assert "net.safetensors" in sections.pop("passed over")
    assert sections == {
        "items": "net, optimizer, robot",
        "changed": "optimizer.param_groups.0.lr: 0.1 -> 0.5",
        "kept live": "replay",
        "new": "ema",
        "inexact": "robot: declared inexact",
    }
