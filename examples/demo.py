"""Trains dqn_cartpole.py twice, straight through and killed three times, and compares the results.

That script lists none of its state: it loops over `savegame.resumable`.

python examples/demo.py runs/demo
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

import savegame

SCRIPT = Path(__file__).with_name("dqn_cartpole.py")
console = Console(highlight=False, markup=False)


def train(directory, steps, kills, bars):
    """Runs the script to its end. A moment after it passes each step in `kills`, it gets SIGKILL and starts again."""
    bar = bars.add_task(directory.name, total=steps, note="")
    for kill in [*kills, None]:
        command = [sys.executable, SCRIPT, directory, "--steps", str(steps)]
        with open(f"{directory}.log", "a") as log:
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        with process:
            for line in process.stdout:
                if not line.startswith("step "):
                    continue
                _, step, *note = line.split()
                bars.update(bar, completed=int(step), **({"note": " ".join(note)} if note else {}))
                if note and not console.is_terminal and int(step) < steps:
                    console.print(f"{directory.name}: {line.strip()}")
                if kill is not None and int(step) >= kill:
                    time.sleep(random.uniform(0, 0.1))
                    process.kill()
                    break
        if kill is not None:
            latest = savegame.Run(directory).latest
            console.print(
                f"{directory.name}: SIGKILL after step {step}; restarting from {latest.step if latest else 0}"
            )
        elif process.returncode:
            sys.exit(f"{SCRIPT.name} failed; see {directory}.log")


def torch_save_cost(state, path):
    """Median seconds, without a sync, and bytes."""
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        torch.save(state, path)
        seconds.append(time.perf_counter() - start)
        size = path.stat().st_size
        path.unlink()
    return statistics.median(seconds), size


def compare(folder):
    straight, killed = savegame.Run(folder / "straight"), savegame.Run(folder / "killed")
    one, other = straight.latest.load("policy"), killed.latest.load("policy")
    same = all(one[name].numpy().tobytes() == other[name].numpy().tobytes() for name in one)
    console.print(f"\nReturn: {killed.latest.score:.0f} at the end and {killed.best.score:.0f} at best, of 500.")
    console.print(f"Final weights: {'identical, bit for bit' if same else 'DIFFERENT'}.", style="bold")

    # The final save is left out: it audits the whole buffer.
    costs = [checkpoint.stats for checkpoint in straight.checkpoints[:-1]]
    ours = [statistics.median(cost[name] for cost in costs) for name in ("stall_seconds", "bytes_written")]
    theirs = torch_save_cost(straight.latest.load(), folder / "state.pt")
    table = Table("per save (median)", "stall", "written")
    for name, (seconds, size) in (("savegame", ours), ("torch.save", theirs)):
        table.add_row(name, f"{seconds * 1000:.1f} ms", f"{size / 1e6:.1f} MB")
    console.print(table)
    return same


def main(folder, steps):
    for name in ("straight", "killed"):
        shutil.rmtree(folder / name, ignore_errors=True)
    os.makedirs(folder, exist_ok=True)
    kills = sorted(random.sample(range(steps // 10, steps * 8 // 10), 3))
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("step {task.completed}  {task.fields[note]}")
    with Progress(*columns, console=console) as bars, ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(train, folder / name, steps, at, bars) for name, at in (("straight", []), ("killed", kills))
        ]
        for run in runs:
            run.result()
    same = compare(folder)
    subprocess.run([sys.executable, "-m", "savegame", "report", folder / "killed"], check=True)
    sys.exit(0 if same else 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/demo"))
    parser.add_argument("--steps", type=int, default=24_000)
    main(**vars(parser.parse_args()))
