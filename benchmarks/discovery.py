"""What `resumable` costs beyond a Checkpointer with the same state, and what `savegame run` adds to a start."""

import argparse
import copy
import os
import resource
import statistics
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import savegame

PASSES, SAVES, STARTS = 200_000, 40, 7
SET_UPS = {
    "NumPy": "import numpy as np\nmodel = np.random.default_rng(0).normal(size=(64, 4))",
    "torch": "import torch\nmodel = torch.nn.Linear(4, 64)",
}
HEADS = {"for": f"for step in range({PASSES}):", "while": f"while total < {PASSES}:"}
SIZES = {"PPO's size": (64, 2048), "SAC's size": (256, 1_000_000)}  # the networks' width, and the buffer's rows


def _idle_pass(directory):
    """Seconds, the loop's own included. The clock starts in the first pass, after the state is found."""
    times = []
    for index in savegame.resumable(range(PASSES), directory):
        if index == 0 or index == PASSES - 1:
            times.append(time.perf_counter())
    return (times[1] - times[0]) / (PASSES - 1)


def _idle_pass_of_script(folder, head):
    """The same under `savegame run`, for a loop with this head."""
    folder.mkdir(parents=True)
    body = f"    total += 1\n    if total in (1, {PASSES}):\n        times.append(time.perf_counter())\n"
    ending = f"print((times[1] - times[0]) / {PASSES - 1})"
    (folder / "train.py").write_text(f"import time\ntotal, times = 0, []\n{head}\n{body}{ending}")
    command = [sys.executable, "-m", "savegame", "run", "run", "--", sys.executable, "train.py"]
    return float(subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout)


def _play():
    """An episode of a gridworld in plain Python. Returns its seconds."""
    started, cell = time.perf_counter(), 0
    for step in range(5000):
        for move in (1, 8, -1):
            cell = (cell + move * step) % 64
    return time.perf_counter() - started


def _inner_loops(directory):
    """The time of an episode inside a watched loop, over that of one outside. The two take turns."""
    ratios = []
    for number in range(15):
        outside, inside = [_play() for _ in range(40)], []
        for _ in savegame.resumable(range(40), directory / str(number)):
            inside.append(_play())
        ratios.append(statistics.median(inside) / statistics.median(outside))
    return statistics.median(ratios)


class Replay:
    def __init__(self, rows):
        self.obs, self.count = np.ones((rows, 4), np.float32), 0

    def add(self, obs):
        self.obs[self.count % len(self.obs)] = obs[0]
        self.count += 1


def _set_up(width, rows):
    """As a single-file script has it, with 40 arguments. Those are settings, which discovery looks at in each save."""
    args = argparse.Namespace(rate=1e-3, **{f"option_{number}": number / 2 for number in range(39)})
    net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
    envs = gym.make_vec("CartPole-v1", 4, vectorization_mode="sync")
    optimizer = torch.optim.Adam(net.parameters(), args.rate)
    return args, net, copy.deepcopy(net), optimizer, envs, Replay(rows), envs.reset(seed=0)[0]


def _train(args, net, target, optimizer, envs, replay, obs):
    values = net(torch.from_numpy(obs))
    optimizer.param_groups[0]["lr"] = args.rate
    optimizer.zero_grad()
    (values - target(torch.from_numpy(obs)).detach() - 1).square().mean().backward()
    optimizer.step()
    replay.add(obs)
    return envs.step(values.argmax(1).numpy())[0]


def _found(directory, size):
    args, net, target, optimizer, envs, replay, obs = _set_up(*size)
    loop = savegame.resumable(range(SAVES), directory, every=1, keep_last=None)
    for _ in loop:
        loop.checkpointer.wait()
        yield
        obs = _train(args, net, target, optimizer, envs, replay, obs)


def _listed(directory, size):
    args, net, target, optimizer, envs, replay, obs = _set_up(*size)
    state = {"net": net, "target": target, "optimizer": optimizer, "envs": envs, "replay": replay, "loop": {"obs": obs}}
    with savegame.Checkpointer(directory, state, every=1, total=SAVES, keep_last=None) as ckpt:
        for step in range(ckpt.resume(), SAVES):
            ckpt.wait()
            yield
            state["loop"]["obs"] = _train(args, net, target, optimizer, envs, replay, state["loop"]["obs"])
            ckpt.step(step + 1)


def _stalls(folder, size):
    """The two loops take turns, so that the machine's drift hits both."""
    for _ in zip(_found(folder / "found", size), _listed(folder / "listed", size), strict=True):
        pass
    runs = {name: savegame.Run(folder / name).checkpoints[1:-1] for name in ("found", "listed")}
    return {name: statistics.median(one.stats["stall_seconds"] for one in run) for name, run in runs.items()}


def _cpu_seconds(folder, *arguments):
    """Of a new Python, with cached bytecode as an installed package has it."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _added_to_start(folder, set_up):
    """CPU seconds up to the loop's first pass. The first round fills the cache of bytecode, and does not count."""
    folder.mkdir(parents=True)
    (folder / "train.py").write_text(
        f"import os\n{set_up}\nfor step in range(10):\n    os._exit(0)\n    print(model)\n"
    )
    added = []
    for number in range(STARTS + 1):
        ours = _cpu_seconds(folder, "-m", "savegame", "run", f"run{number}", "--", sys.executable, "train.py")
        added.append(ours - _cpu_seconds(folder, "train.py"))
    return statistics.median(added[1:])


def discovery(folder):
    idle = statistics.median(_idle_pass(folder / f"idle{number}") for number in range(7))
    stalls = {name: _stalls(folder / name, size) for name, size in SIZES.items()}
    starts = {name: _added_to_start(folder / name, set_up) for name, set_up in SET_UPS.items()}
    passes = {
        name: statistics.median(_idle_pass_of_script(folder / name / str(number), head) for number in range(5))
        for name, head in HEADS.items()
    }
    return {"pass": idle, "passes": passes, "inner": _inner_loops(folder / "inner"), "stalls": stalls, "starts": starts}
