"""What a loop does to the process and to its outputs: `logging`, switches, caches and figures."""

import json
import logging
import os
import types

import matplotlib.pyplot as plt
import numpy as np
import pygame
import pytest

import savegame
from tests.files.support import Script

CHANGES = """
    import decimal, functools, gc, io, json, logging, logging.handlers, warnings
    from concurrent.futures import Future
    from rich.progress import Progress

    class EveryThird(logging.Filter):
        count = 0
        def filter(self, record):
            self.count += 1
            return self.count % 3

    class Rows(logging.Handler):
        def emit(self, record):
            vars(self).setdefault("rows", []).append(record.getMessage())

    @functools.lru_cache(maxsize=3)
    def level(number):
        return number

    log, text, seen = logging.getLogger("train"), io.StringIO(), []
    first, spare = logging.FileHandler("first.log"), logging.FileHandler("spare.log")
    log.addHandler(first)
    held = logging.handlers.MemoryHandler(4, target=logging.FileHandler("held.log"))
    log.addHandler(held)
    os.makedirs("tools", exist_ok=True)
    with open("tools/late_tool.py", "w") as file:
        file.write("NUMBER = 3")
    bars = Progress(disable=True)
    whole, result = bars.add_task("run", total=8), None
    loop = savegame.resumable(range(10), "run", every=2)
    for step in loop:
        if step % 3 == 0:
            epoch, result = bars.add_task("epoch", total=3), Future()
            result.set_result(step)
        bars.advance(whole)
        bars.advance(epoch)
        seen.append([result.result(), [task.percentage for task in bars.tasks], bars.finished])
        if step == 0:
            log.setLevel(logging.DEBUG)
            log.propagate = False
            first.setFormatter(logging.Formatter("{levelname} {message}", style="{"))
            first.addFilter(EveryThird())
            late = logging.FileHandler("late.log", "w")
            late.addFilter(lambda record: record.msg != 3)
            log.addHandler(late)
            log.addHandler(spare)
        if step == 1:
            logging.basicConfig(filename="root.log", format="%(name)s: %(message)s")
            other, rows = logging.getLogger("eval.env"), Rows()
            for handler in (rows, logging.StreamHandler(text), logging.handlers.TimedRotatingFileHandler("timed.log")):
                other.addHandler(handler)
            adapter = logging.LoggerAdapter(other, {})
            sys.path.append("tools")
            gc.disable()
            warnings.simplefilter("error", RuntimeWarning)
            decimal.getcontext().prec = 5
            np.set_printoptions(precision=2)
        if step == 3:
            log.removeHandler(spare)
            logging.disable(logging.DEBUG)
        if step == 5:
            log.removeHandler(late)
            late.close()
        log.debug(-step)
        log.info(step)
        if step:
            adapter.warning(step)
        level(step * step % 5)
        seen.append([str(np.ones(1) / 3), str(decimal.Decimal(1) / 3), gc.isenabled(), warnings.filters[0][0]])
        stop(step)
    import late_tool
    held.flush()
    logs = [open(f"{name}.log").read() for name in ("first", "spare", "late", "root", "timed", "held")]
    print(json.dumps([logs, rows.rows, text.getvalue(), seen, level.cache_info(), late_tool.NUMBER]))
    assert loop.resumed is None or loop.resumed.exact, loop.resumed
"""


def test_logging_switches_bars_and_counts_of_caches_end_as_in_a_straight_run(tmp_path):
    script = Script(tmp_path / "killed", CHANGES)
    script.kill(3)
    script.kill(7)
    assert json.loads(script.finish().stdout) == json.loads(Script(tmp_path / "straight", CHANGES).finish().stdout)


def test_the_working_directory_is_restored_unless_it_is_gone(tmp_path, monkeypatch):
    def start():
        monkeypatch.chdir(tmp_path)
        with savegame.Checkpointer(tmp_path / "run", {"numbers": []}) as ckpt:
            if not ckpt.resume():
                os.chdir("stage")
                ckpt.save(1)
        return os.path.basename(os.getcwd()), ckpt.resumed

    (tmp_path / "stage").mkdir()
    start()
    folder, resumed = start()
    assert folder == "stage" and resumed.exact
    (tmp_path / "stage").rmdir()
    assert [gap.path for gap in start()[1].gaps] == ["process.working_directory"]


def test_a_handler_is_not_built_for_a_file_that_the_run_has_not_written(tmp_path):
    log = logging.getLogger("unopened")
    for _ in range(2):
        log.handlers.clear()
        with savegame.Checkpointer(tmp_path / "run", {"numbers": []}) as ckpt:
            if not ckpt.resume():
                log.addHandler(logging.FileHandler(tmp_path / "other.log", delay=True))
                ckpt.save(1)
    log.error("lost")
    assert "no log of this run" in ckpt.resumed.inexact[0] and not (tmp_path / "other.log").exists()


def test_a_surface_that_the_loop_reads_keeps_its_pixels(tmp_path):
    for _ in range(2):
        world = types.SimpleNamespace(trail=pygame.Surface((4, 4)))
        with savegame.Checkpointer(tmp_path, {"world": world}) as ckpt:
            world.trail.set_at((step := ckpt.resume(), 0), "red")
            ckpt.save(step + 1)
    assert [world.trail.get_at((x, 0)).r for x in range(3)] == [255, 255, 0]


def extends_a_line(points):
    axes = plt.subplots(figsize=(1, 1))[1]
    (line,), image = axes.plot([], []), axes.imshow(np.zeros((2, 2)), vmin=0, vmax=9)

    def step():
        line.set_data(np.append(line.get_xdata(), len(points)), np.append(line.get_ydata(), points[-1]))
        if len(points) == 2:
            image.set_data(np.full((2, 2), points[-1]))
            axes.set(title="late", xlim=(0, 9), ylim=(0, 9))

    return step


def clears_its_axes(points):
    axes = plt.subplots(figsize=(1, 1))[1]
    return lambda: (axes.clear(), axes.plot(points))


def clears_the_current_figure(points):
    return lambda: (plt.clf(), plt.plot(points))


def opens_a_figure_in_each_pass(points):
    return lambda: (plt.figure(figsize=(1, 1)), plt.plot(points))


def leaves_solids_alone(points):
    axes = plt.figure(figsize=(1, 1)).add_subplot(projection="3d")
    axes.scatter([0, 1], [0, 1], [0, 1])
    axes.bar3d([0], [0], [0], 1, 1, 1)
    (line,) = axes.plot([0], [0], [0])
    return lambda: len(points) == 2 and line.set_data_3d([0, 1], [0, 1], [1, 0])


def adds_lines(points):
    axes = plt.subplots(figsize=(1, 1))[1]
    return lambda: axes.plot([len(points)], points[-1:], "o")


def adds_lines_to_the_current_figure(points):
    return lambda: plt.plot([len(points)], points[-1:], "o")


def clears_only_once(points):
    axes = plt.subplots(figsize=(1, 1))[1]
    return lambda: axes.clear() if len(points) == 1 else axes.plot([len(points)], points[-1:], "o")


def adds_a_legend_once(points):
    axes = plt.subplots(figsize=(1, 1))[1]
    axes.plot([0, 1], label="return")
    return lambda: len(points) == 1 and axes.legend()


def adds_a_grid_once(points):
    axes = plt.subplots(figsize=(1, 1))[1]
    return lambda: len(points) == 1 and axes.grid()


def sets_its_ticks_in_each_pass(points):
    axes = plt.subplots(figsize=(1, 1))[1]
    return lambda: (axes.set_xticks(points), axes.grid(visible=True))


def draw(program, directory, stop):
    points = []
    step = program(points)
    with savegame.Checkpointer(directory, {"points": points}, every=None) as ckpt:
        for index in range(ckpt.resume(), stop):
            points.append(index * index % 7)
            step()
        ckpt.save(stop)
    plt.gcf().canvas.draw()
    picture = bytes(plt.gcf().canvas.buffer_rgba())
    plt.close("all")
    return picture, ckpt.resumed


RESTORED = (
    *(extends_a_line, clears_its_axes, clears_the_current_figure, opens_a_figure_in_each_pass),
    *(leaves_solids_alone, sets_its_ticks_in_each_pass),
)
LACKING = adds_lines, adds_lines_to_the_current_figure, clears_only_once, adds_a_legend_once, adds_a_grid_once


@pytest.mark.parametrize("program", [*RESTORED, *LACKING], ids=lambda program: program.__name__)
def test_a_figure_is_a_gap_just_if_its_picture_differs(tmp_path, monkeypatch, program):
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "figure", plt.figure)  # a resume may wrap it
    straight, _ = draw(program, tmp_path / "straight", 5)
    draw(program, tmp_path / "stopped", 3)
    picture, resumed = draw(program, tmp_path / "stopped", 5)
    assert (picture == straight) == (program in RESTORED)
    assert [gap.path for gap in resumed.gaps] == ["matplotlib.figures"] * (program in LACKING)
