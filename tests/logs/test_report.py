"""`savegame report`: the figures' numbers, and the page as headless Chromium shows it."""

import json
import math
import re

import numpy as np
import plotly.graph_objects as go
import pytest
import torch
from click.testing import CliRunner

import savegame
from savegame.cli import main
from savegame.listeners import Logger
from savegame.report import drift, page
from tests.logs.support import in_chromium, read_report
from tests.support import flip_bit, run_code

ODD = '</script><b id="injected">%{x}<a href="#link">&amp;'
# Added to the page under test. It asks the browser what it has drawn, loaded and refused.
PROBE = """<script>
(async () => {
  while (!document.body.dataset.drawn) await new Promise((resolve) => setTimeout(resolve, 20));
  const all = (selector) => [...document.querySelectorAll(selector)];
  const found = {
    marks: all(".plot").map((plot) => plot.querySelectorAll(".js-line, .point, .hm image").length),
    headings: all("h1, h3").map((heading) => heading.firstChild.textContent),
    labels: all("svg text").map((label) => label.textContent),
    cells: all("td").map((cell) => cell.textContent),
    markup: all("#injected, main a").filter((one) => !one.closest(".modebar")).length,
    videos: all("video").map((video) => [video.videoWidth, video.videoHeight]),
    loaded: performance.getEntriesByType("resource").map((one) => one.name).filter((url) => !url.startsWith("data:")),
    overflow: document.documentElement.scrollWidth > innerWidth,
  };
  document.body.dataset.found = JSON.stringify(found);
})();
</script>"""


def report(*arguments, code=0):
    result = CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def trace(figure, name):
    return next(one for one in figure["data"] if one["name"] == name)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Stopped at step 250 and resumed from 200. One layer grows by a tenth in 100 steps, and one is frozen."""
    run = tmp_path_factory.mktemp("report") / "run"
    for stop in (250, 500):
        policy = torch.nn.ModuleDict({ODD: torch.nn.Linear(4, 4), "frozen": torch.nn.Linear(4, 4).bfloat16()})
        logger = Logger({ODD: ODD, "stop": stop}, name=ODD, notes=ODD, tags=[ODD], summary=False)
        state = {"policy": policy, "replay": np.random.default_rng(0).random(1000)}
        with savegame.Checkpointer(run, state, every=100, total=500, keep_last=4, listeners=[logger]) as ckpt:
            for step in range(ckpt.resume() + 1, stop + 1):
                logger.log({"loss": {333: 50.0, 444: math.nan}.get(step, 1 / step), "text": ODD}, step)
                if step % 100 == 0:
                    logger.log({ODD: step}, step, "eval")
                    logger.log_video(np.full((3, 24, 32, 3), 99, np.uint8), step, name=ODD)
                    for parameter in policy[ODD].parameters():
                        parameter.data *= 1.1
                ckpt.step(step, score=-abs(step - 300) if step % 100 == 0 else None)
    report(run)
    return run


def test_the_curves_carry_the_runs_numbers_and_marks(run):
    _, figures = read_report(run / "report.html")
    score = figures["Score"]
    assert (trace(score, "score")["x"], trace(score, "score")["y"]) == (
        [100, 200, 300, 400, 500],
        [-200, -100, 0, -100, -200],
    )
    assert trace(score, "best")["x"] == [300]
    for figure in (score, figures["train/loss"], figures[f"eval/{ODD}"]):
        assert trace(figure, "checkpoint")["x"] == [200, 300, 400, 500]
        assert trace(figure, "restart")["x"] == [200, 200, None]
    loss = figures["train/loss"]
    assert len(trace(loss, "mean")["y"]) < 500 and max(trace(loss, "highest")["y"]) == 50
    assert trace(loss, "mean")["y"][0] == pytest.approx(np.mean([1, 1 / 2, 1 / 3, 1 / 4]))
    assert trace(loss, "not finite")["x"] == [444]


def test_drift_per_layer(run):
    _, figures = read_report(run / "report.html")
    (heat,) = figures["Since the checkpoint before"]["data"]
    assert heat["x"] == ["300", "400", "500"]
    assert heat["z"] == [pytest.approx([0.1] * 3, rel=1e-4), [0, 0, 0]]
    grown, frozen = figures["Since step 200"]["data"]
    assert (grown["y"], frozen["name"]) == (pytest.approx([0, 0.1, 0.21, 0.331], rel=1e-4), "policy.frozen")


def test_save_cost_and_disk_use(run):
    _, figures = read_report(run / "report.html")
    kept = savegame.Run(run).checkpoints
    stalls = trace(figures["Time"], "stall")["y"]
    assert len(stalls) == 5  # the deleted checkpoint's too
    assert stalls[1:] == pytest.approx([one.stats["stall_seconds"] * 1000 for one in kept])
    assert trace(figures["Bytes"], "written")["y"][1:] == [one.stats["bytes_written"] for one in kept]
    files = [[path.stat() for path in one.path.rglob("*") if path.is_file()] for one in kept]
    disk = figures["Disk"]
    assert trace(disk, "own")["y"] == [sum(f.st_size for f in its if f.st_nlink == 1) for its in files]
    assert trace(disk, "shared")["y"] == [sum(f.st_size for f in its if f.st_nlink > 1) for its in files]
    assert trace(disk, "running total")["y"][-1] == sum({f.st_ino: f.st_size for its in files for f in its}.values())


def test_plotly_accepts_every_figure(run):
    for figure in read_report(run / "report.html")[1].values():
        assert len(go.Figure(figure).data) == len(figure["data"])


@pytest.mark.browser
def test_in_chromium(run, tmp_path):
    found = in_chromium(run / "report.html", PROBE, tmp_path)
    assert len(found["marks"]) == 8 and all(found["marks"])
    assert (found["markup"], found["loaded"], found["overflow"]) == (0, [], False)
    assert {ODD, f"eval/{ODD}"} <= set(found["headings"])
    assert any(label.endswith(ODD[-30:]) for label in found["labels"])
    assert {ODD, "Resumed exactly; stop: 250 → 500"} <= set(found["cells"])
    assert found["videos"] == [[32, 24]] * 5


def test_without_torch_and_without_changing_the_run(run, tmp_path):
    def listing():
        return {path: path.stat().st_mtime_ns for path in run.rglob("*")}

    before = listing()
    code = "import sys; sys.modules['torch'] = None; from savegame.cli import main; main()"
    told = json.loads(run_code(code, "report", run, "-o", tmp_path / "new/out.html", "--json").stdout)
    assert (told["path"], told["checkpoints"], told["problems"]) == (str(tmp_path / "new/out.html"), 4, [])
    assert read_report(tmp_path / "new/out.html")[1] == read_report(run / "report.html")[1]
    assert listing() == before
    assert str(run.parent) not in (tmp_path / "new/out.html").read_text()


def test_videos_give_way_to_the_size_limit(run, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "VIDEO_BYTES", 2.5 * next(run.glob("logs/videos/*")).stat().st_size)
    report(run, "-o", tmp_path)
    body, _ = read_report(tmp_path / "report.html")
    assert re.findall(r"step (\d+)</span></h3><video", body) == ["400", "500"]
    assert "3 more are in" in body


def test_a_run_with_no_logger_a_rollback_and_a_late_score(tmp_path):
    state = {"model": {"w": np.ones(4), "zero": np.zeros(2)}, "replay": np.ones(4)}
    with savegame.Checkpointer(tmp_path, state, keep_last=None, mode="min") as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, score=step)
            state["model"]["w"] *= 2
        ckpt.rollback(2)
        state["model"]["w"] *= 1.5
        state["model"]["zero"] += 1
        ckpt.save(4)
    savegame.Run(tmp_path).latest.set_score(0.5)
    report(tmp_path)
    body, figures = read_report(tmp_path / "report.html")
    assert "This run has no metrics" in body
    marked = {one["name"]: one["x"] for one in figures["Score"]["data"]}
    assert [marked[name] for name in ("score", "rolled back", "best", "restart")] == [[1, 2, 4], [3], [4], [2, 2, None]]
    assert figures["Since the checkpoint before"]["data"][0]["z"] == [[1, 0.5], [0, 1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_drift_in_batches_past_damage_masks_nan_and_a_resized_layer(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(drift, "_BATCH_BYTES", 16)
    net = torch.nn.ParameterDict({name: torch.ones(8, dtype=dtype) for name in ("a", "b", "c")})
    net.register_buffer("mask", torch.tensor([1, -torch.inf]))
    with savegame.Checkpointer(tmp_path, {"net": net}, keep_last=None) as ckpt:
        for step in (1, 2, 3, 4):
            net["a"].data.fill_(step)
            if step == 4:
                net["b"].data[0], net["c"] = torch.nan, torch.ones(9, dtype=dtype)
            ckpt.save(step)
    flip_bit(next(path for path in savegame.Run(tmp_path).at(2).path.rglob("net*.safetensors")), 100)
    assert "is damaged" in report(tmp_path).output
    body, figures = read_report(tmp_path / "report.html")
    assert "is damaged" in body and "has NaN" in body
    (heat,) = figures["Since the checkpoint before"]["data"]
    assert heat["x"] == ["3", "4"]
    assert heat["z"] == [[2, pytest.approx(1 / 3)], [0, None], [None, None], [0, 0]]


def test_a_live_run_with_no_checkpoint_yet_and_damaged_logs(tmp_path):
    logger = Logger(summary=False)
    (tmp_path / "private.mp4").write_bytes(b"not the run's")
    with savegame.Checkpointer(tmp_path / "run", {}, listeners=[logger]) as ckpt:
        ckpt.resume()
        logger.log({"a": 1, "huge": 10**400}, 1)
        with (tmp_path / "run/logs/metrics.jsonl").open("a") as file:
            file.write('rubbish\n{"step":1,"time":1,"v":{"video":"../../private.mp4"},"w":[1]}\n{"step":2,"ti')
        report(tmp_path / "run")
    body, figures = read_report(tmp_path / "run/report.html")
    assert list(figures) == ["train/a", "train/huge"]
    assert "running or killed" in body and "<video" not in body


def test_mistakes_get_one_line(run, tmp_path):
    checkpoint = savegame.Run(run).latest.path
    (tmp_path / "file").write_text("mine")
    for arguments, message in [
        ([tmp_path / "nowhere"], "does not exist"),
        ([tmp_path], "is not a savegame run"),
        ([run, "-o", tmp_path / "file"], "is not an HTML file"),
        ([run, "-o", tmp_path / "file/out.html"], "cannot be written"),
    ]:
        (line,) = report(*arguments, code=1).output.splitlines()
        assert message in line
    assert "is one checkpoint" in report(checkpoint, code=2).output
    assert (tmp_path / "file").read_text() == "mine"
