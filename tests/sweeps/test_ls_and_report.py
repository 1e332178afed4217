"""`savegame ls` and `savegame report` on a folder of runs."""

import json
import math
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import plotly.graph_objects as go
import pytest
import torch
from click.testing import CliRunner

import savegame
from savegame.cli import main
from savegame.listeners import Logger
from savegame.report import groups
from savegame.report.sweep import RunSummary
from savegame.store.logs import Curve
from tests.durability.forgery import forge, manifest_of
from tests.logs.support import in_chromium, read_report
from tests.support import flip_bit, run_code

ODD = '</script><b id="injected">%{x}<a href="#link">&amp;\x1b[2J'
PROBE = """<script>
(async () => {
  const drawn = async () => {
    do await new Promise((resolve) => setTimeout(resolve, 20));
    while (!document.body.dataset.drawn);
  };
  const all = (selector) => [...document.querySelectorAll(selector)];
  const lines = () => all("#plot-0 .js-line").length;
  const table = all("table.sortable")[1];
  const sorted = (title) => {
    const heading = [...table.tHead.rows[0].cells].find((cell) => cell.textContent.trim() === title);
    heading.firstChild.click();
    return [...table.tBodies[0].rows].map((row) => row.cells[heading.cellIndex].textContent);
  };
  await drawn();
  const found = { lines: [lines()], up: sorted("best score"), down: sorted("best score"), lr: sorted("lr") };
  Plotly.Fx.hover("plot-0", [{ curveNumber: 2, pointNumber: 0 }]);
  found.hover = all(".hovertext").map((label) => label.textContent).join();
  found.markup = all("#injected, main a").filter((one) => !one.closest(".modebar")).length;
  all("input[data-group]")[0].click();
  await drawn();
  found.lines.push(lines());
  found.loaded = performance.getEntriesByType("resource").length;
  found.overflow = document.documentElement.scrollWidth > innerWidth;
  document.body.dataset.found = JSON.stringify(found);
})();
</script>"""


def command(*words, code=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def answer(*words):
    return json.loads(command(*words, "--json").stdout)


def train(path, config, level=0.0, *, stop=20, error=None, **options):
    """Its score at step s is `level + s`."""
    listeners = [] if config is None else [Logger(config, summary=False)]
    with suppress(error or ()), savegame.Checkpointer(path, {}, every=10, listeners=listeners, **options) as ckpt:
        ckpt.resume()
        for step in range(10, stop + 1, 10):
            for logger in listeners:
                logger.log({"return": level + step}, step, "eval")
            ckpt.step(step, score=level + step)
        if error:
            raise error


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    for name, lr, seed, level in (("a", 0.5, 1, 80), ("b", 0.5, 2, 90), ("c", 1e-05, 1, -11)):
        config = {"env": "Ant", "lr": lr, "seed": seed, "run_name": name, ">net": {ODD: f"{ODD}{lr}"}}
        train(folder / name, config, level, total=20)
    return folder


def test_ls_shows_state_step_best_size_and_the_settings_that_differ(three):
    rows = answer("ls", three)
    assert [(row["name"], row["state"], row["step"], row["best_score"]) for row in rows] == [
        ("a", "finished", 20, 100),
        ("b", "finished", 20, 110),
        ("c", "finished", 20, 9),
    ]
    assert list(rows[0]["settings"]) == ["lr", "seed", "run_name", f">net.{ODD}"]
    files = [path.stat() for path in (three / "a").rglob("*") if path.is_file()]
    assert rows[0]["bytes"] == sum({file.st_ino: file.st_size for file in files}.values())
    text = command("ls", three).output
    head, *_, last, total = text.splitlines()
    assert head.split()[:7] == ["run", "state", "step", "best", "size", "lr", "seed"] and " >net." in head
    assert "run_name" not in head
    assert last.split()[:4] == ["c", "finished", "20", "9"] and " 1e-05 " in last and total.startswith("3 runs in ")
    assert "\x1b" not in text and "Ant" not in text


def test_every_state_and_a_report_past_bad_runs(tmp_path):
    train(tmp_path / "stopped", None)
    train(tmp_path / "finished", None, total=20)
    train(tmp_path / "failed", {"a": 1}, error=RuntimeError)
    train(tmp_path / "interrupted", {"a": 1.0}, error=KeyboardInterrupt)
    train(tmp_path / "damaged", {"a": 1})
    flip_bit(savegame.Run(tmp_path / "damaged").latest.path / "manifest.json", 200)
    (tmp_path / "damaged/logs/config.json").write_text("{")
    train(tmp_path / "unreadable", None)
    newer = savegame.Run(tmp_path / "unreadable").latest.path
    forge(newer, {**manifest_of(newer), "version": 99})
    with savegame.Checkpointer(tmp_path / "diverged", {"policy": (net := torch.nn.Linear(1, 1))}) as ckpt:
        net.bias.data += math.nan
        ckpt.save(1)
    code = """
        import os, savegame
        savegame.Checkpointer("killed", {}, listeners=[savegame.listeners.Logger()]).resume()
        os._exit(9)
    """
    run_code(code, cwd=tmp_path, returncode=9)
    with savegame.Checkpointer(tmp_path / "running", {}) as ckpt:
        ckpt.resume()
        rows = answer("ls", tmp_path)
        told = answer("report", tmp_path)
        assert "config.json cannot be read" in command("ls", tmp_path).stderr
    assert len(rows) == told["runs"] == 9 and all(row["state"] == row["name"] for row in rows)
    assert not any(row["settings"] for row in rows) and len(told["problems"]) == 3


def test_a_run_with_runs_inside_is_still_one_run(tmp_path):
    train(tmp_path, None)
    train(tmp_path / "finetune", None)
    assert [row["step"] for row in answer("ls", tmp_path)] == [10, 20]
    assert "needs a folder of runs" in command("report", tmp_path, "--group-by", "lr", code=2).output


def test_curves_are_grouped_with_the_spread_over_seeds(three, tmp_path):
    told = answer("report", three, "-o", tmp_path)
    assert [group["runs"] for group in told["groups"]] == [["a", "b"], ["c"]]
    body, figures = read_report(tmp_path / "report.html")
    assert list(figures) == ["Score", "eval/return"] and str(three) not in body
    for figure in figures.values():
        assert len(go.Figure(figure).data) == 4
        assert [(one["meta"], one["name"], one["x"], one["y"]) for one in figure["data"]] == [
            (0, "lowest", [10, 20], [90, 100]),
            (0, "highest", [10, 20], [100, 110]),
            (0, "mean", [10, 20], [95, 105]),
            (1, "mean", [10, 20], [-1, 9]),
        ]
    assert ">105<" in body and ">7.0711<" in body and "may differ in seed, run_name" in body


def test_group_by(three, tmp_path):
    told = answer("report", three, "-o", tmp_path, "--group-by", "seed")
    assert told["groups"] == [{"label": "seed=2", "runs": ["b"]}, {"label": "seed=1", "runs": ["a", "c"]}]
    assert "Choose among: seed" in command("report", three, "--group-by", "seeds", code=1).output


def test_the_best_group_comes_first_unless_the_modes_differ(tmp_path):
    for level in (5, 1):
        train(tmp_path / str(level), {"x": level}, -level, mode="min")
    assert [group["label"] for group in answer("report", tmp_path)["groups"]] == ["x=5", "x=1"]
    train(tmp_path / "9", {"x": 9})
    assert "none is called the best" in command("report", tmp_path).output
    assert "Best run" not in read_report(tmp_path / "report.html")[0]


@pytest.mark.parametrize(
    "runs, expected",
    [
        ({"a": {"env.seed": 1, "device": "cuda:0"}, "b": {"env.seed": 2, "device": "cuda:1"}}, ["a b"]),
        ({"a": {"seed": 1, "env_id": "Ant"}, "b": {"seed": 2, "env_id": "Hopper"}}, ["a", "b"]),
        ({"a": {"seed_steps": 1}, "b": {"seed_steps": 2}}, ["a", "b"]),
        ({"a": {"lr": math.nan}, "b": {"lr": math.nan}, "c": {"lr": None}, "d": {"other": 1}}, ["a b", "c", "d"]),
        ({"a": {"exp_name": "x"}, "b": {"exp_name": "x"}, "c": {"exp_name": "y"}}, ["a b", "c"]),
        ({"mine": {"seed": 1, "name": "mine"}, "base": {"seed": 1, "name": "base"}}, ["mine", "base"]),
        ({name: {"lr": 1} for name in ("p/s1", "p/s2", "q/s1")}, ["p/s1 p/s2", "q/s1"]),
        (
            {name: {} for name in ("seed1_1767225600", "seed2_1767225700", "layers2")},
            ["seed1_1767225600 seed2_1767225700", "layers2"],
        ),
    ],
)
def test_which_runs_are_seeds_of_one_experiment(runs, expected):
    found = groups.automatic([RunSummary(name, Path(name), settings=settings) for name, settings in runs.items()])
    assert [" ".join(run.name for run in group.runs) for group in found] == expected


def test_runs_that_log_at_their_own_steps_end_early_or_diverge():
    curves = [([0, 10, 20], [0, 10, 20]), ([0, 5, 5], [2, 6, 8]), ([0, 10, 20], [4, 14, math.inf])]
    band = groups.band([groups.thinned(Curve(*np.array(curve, float))) for curve in curves])
    assert [column.tolist() for column in band] == [
        [0, 5, 10, 20],
        [2, 7, 12, 20],
        [0, 5, 10, 20],
        [4, 9, 14, 20],
        [3, 3, 2, 1],
    ]
    steps = np.arange(100_000)
    long = groups.band([groups.thinned(Curve(steps + shift, 2.0 * (steps + shift))) for shift in (0, 7)])
    assert len(long.steps) <= groups.MOST_POINTS + 4 and long.mean == pytest.approx(2 * long.steps)


def browse(folder, tmp_path):
    command("report", folder, "-o", tmp_path)
    found = in_chromium(tmp_path / "report.html", PROBE, tmp_path)
    assert (found["markup"], found["loaded"], found["overflow"]) == (0, 0, False)
    return found


@pytest.mark.browser
def test_three_runs_in_chromium(three, tmp_path):
    found = browse(three, tmp_path)
    assert (found["up"], found["down"]) == (["9", "100", "110"], ["110", "100", "9"])
    assert (found["lr"], found["lines"]) == (["1e-05", "0.5", "0.5"], [4, 1])
    assert (
        found["hover"].startswith("1: ")
        and ODD[:-4] in found["hover"]
        and "95 at step 10, over 2 runs" in found["hover"]
    )


@pytest.mark.browser
def test_fifty_runs_in_chromium(three, tmp_path):
    for index in range(50):
        copy = shutil.copytree(three / "abc"[index % 3], tmp_path / f"sweep/{index}")
        (copy / "logs/config.json").write_text(json.dumps({"lr": index // 2, "seed": index % 2}))
    found = browse(tmp_path / "sweep", tmp_path)
    assert found["lr"] == [str(index // 2) for index in range(50)]
    assert found["lines"] == [30, 27]  # the ten best of 25 groups, each with a mean and two edges
