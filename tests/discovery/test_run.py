"""`savegame run`, on scripts that know nothing of savegame."""

import signal
import sys
import textwrap

import pytest

import savegame
from tests.support import run_python

pytestmark = pytest.mark.pythons

# It kills itself at pass KILL, once the save before that is on the disk.
TICK = """
import glob, os, time
def tick(n):
    if os.environ.get("KILL") == str(n):
        while not glob.glob("run/step-*4-*"):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
"""

SAC = """
import argparse, time
import gymnasium as gym, numpy as np, torch
from tick import tick

class Buffer:
    def __init__(self, size):
        self.rows, self.count = np.zeros((size, 3), np.float32), 0
    def add(self, row):
        self.rows[self.count % len(self.rows)], self.count = row, self.count + 1
    def sample(self):
        return torch.tensor(self.rows[np.random.randint(min(self.count, len(self.rows)), size=4)])

if __name__ == "__main__":
    args, start_time = argparse.Namespace(seed=1, steps=12, lr=0.01), time.time()
    run_name = f"sac__{int(time.time())}"
    np.random.seed(args.seed), torch.manual_seed(args.seed)
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("Pendulum-v1", max_episode_steps=5)])
    actor, memory = torch.nn.Linear(3, 1), torch.nn.LSTM(3, 3)
    log_alpha, alpha = torch.zeros(1, requires_grad=True), 1.0
    optimizer, rb = torch.optim.Adam([*actor.parameters(), log_alpha], args.lr), Buffer(5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    obs, hidden = envs.reset(seed=args.seed)[0], None
    for global_step in range(args.steps):
        tick(global_step)
        with torch.no_grad():
            features, hidden = memory(torch.tensor(obs), hidden)
            action = torch.distributions.Normal(actor(features), alpha).sample()
        obs, *_ = envs.step(action.numpy())
        rb.add(obs[0])
        if global_step % 2:
            loss = (actor(rb.sample()) - log_alpha.exp()).square().mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step(), schedule.step()
            alpha = log_alpha.exp().item()
        if global_step % 4 == 2:
            logged = loss.item()
    print(actor.weight.tolist(), alpha, logged)
"""

WHILE = """
import random
from tick import tick

class Trainer:
    def __init__(self):
        self.rng, self.n, self.w = random.Random(0), 0, 0.0
    def update(self):
        for _ in range(3):
            self.w += self.rng.random()
    def fit(self, limit):
        best = 0
        while self.n < limit:
            tick(self.n)
            self.update()
            self.n += 1
            best = max(best, self.rng.random())
        return best

def main():
    trainer = Trainer()
    print(trainer.fit(12), trainer.w)

if __name__ == "__main__":
    for _ in range(1):
        Trainer().update(), main()
"""

RANKS = """
import os, sys, torch, torch.distributed as dist
from tick import tick

class Agent:
    def __init__(self, rank):
        self.rank, self.updates, self.rng = rank, 0, torch.Generator().manual_seed(rank)
        self.net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        self.optimizer = torch.optim.Adam(self.net.parameters())

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
agent, x = Agent(dist.get_rank()), torch.zeros(2)
for step in range(8):
    if agent.rank:
        tick(step)
    x = x + torch.rand(2, generator=agent.rng)
    agent.optimizer.zero_grad(), agent.net(x).square().sum().backward(), agent.optimizer.step()
    agent.updates += 1
moments = [slot["exp_avg"].tolist() for slot in agent.optimizer.state.values()]
with open(f"result{dist.get_rank()}", "w") as file:
    print(agent.net.module.weight.tolist(), moments, agent.updates, file=file)
    print(agent.rank, torch.rand(1, generator=agent.rng).item(), x.tolist(), file=file)
dist.barrier()
os._exit(0)  # gloo now and then aborts as the interpreter ends
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "tick.py").write_text(TICK)

    def start(*words, options=(), **more):
        return run_python("-m", "savegame", "run", "run", *options, "--", sys.executable, *words, cwd=tmp_path, **more)

    return start


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))


@pytest.mark.parametrize(
    ("files", "words", "loop"),
    [
        pytest.param({"train": SAC}, ["train.py"], "train.py:24  for global_step", marks=pytest.mark.frameworks),
        ({"train": "from other import main\nmain()", "other": WHILE}, ["train.py"], "other.py:13  while self.n"),
        ({"train": "from other import main\nmain()", "other": WHILE}, ["-m", "train"], "other.py:13  while self.n"),
    ],
    ids=["a single file", "a while in a method of another file", "a module"],
)
def test_killed_and_restarted_it_ends_as_it_does_without_savegame(run, tmp_path, files, words, loop):
    write(tmp_path, **files)
    expected = run_python(*words, cwd=tmp_path).stdout
    killed = run(*words, options=["--every", 4], KILL="6", returncode=-signal.SIGKILL)
    assert f"the loop is {loop}" in killed.stderr
    resumed = run(*words)
    assert resumed.stdout == expected
    assert resumed.stderr.splitlines()[1:] == [f"savegame: resuming {tmp_path / 'run'} from step 4"]
    assert savegame.Run(tmp_path / "run").latest.step == 12
    if "other" in files:
        assert run(*words).stdout == expected


@pytest.mark.frameworks
def test_ranks_under_torchrun(run, tmp_path):
    write(tmp_path, train=RANKS)
    on_loopback = {"GLOO_SOCKET_IFNAME": "lo"}

    def words(count):
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        return [*torchrun, f"--nproc-per-node={count}", "train.py"]

    def results(count):
        return [(tmp_path / f"result{rank}").read_text().splitlines() for rank in range(count)]

    run_python(*words(2), cwd=tmp_path, **on_loopback)
    expected = results(2)
    run(*words(2), options=["--every", "4"], KILL="6", returncode=1, **on_loopback)
    assert run(*words(2), **on_loopback).stderr.count("from step 4\n") == 1
    assert results(2) == expected

    folder = savegame.Run(tmp_path / "run").latest.path
    for name, is_alike in {"loop.agent.net": True, "loop.agent.optimizer": True, "loop": False}.items():
        assert (folder / f"rank-0/{name}.safetensors").samefile(folder / f"rank-1/{name}.safetensors") == is_alike

    assert "inexact" in run(*words(3), **on_loopback).stderr
    *old, (trained, own) = results(3)
    assert old == expected and trained == expected[0][0]
    assert own.split()[0] == "2" and own.split()[1] not in [line.split()[1] for _, line in old]


@pytest.mark.parametrize("end", ["sys.exit(7)", "1 / 0"])
def test_arguments_exit_code_and_traceback_are_the_scripts_own(run, tmp_path, end):
    script = f"""
        import sys
        def main():
            for i in range(3):
                print(sys.argv, __name__, __file__, sys.path[0])
                {end}
        main()
    """
    write(tmp_path, train=script)
    words = ["train.py", "--every", "a b", "-m", "other.py"]
    plain, ours = run_python(*words, cwd=tmp_path, returncode=None), run(*words, returncode=None)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.splitlines()[2:] == plain.stderr.splitlines()


def test_the_loop_can_be_named(run, tmp_path):
    write(tmp_path, train="n = 0\nfor i in range(2):\n    n += 1\nfor j in range(3):\n    n += 1\n")
    assert "No `for` or `while`" in run("train.py", options=["--loop", "train.py:3"], returncode=1).stderr
    assert "takes FILE:LINE" in run("train.py", options=["--loop", "train.py"], returncode=1).stderr
    run("train.py", options=["--loop", "train.py:4"])
    assert savegame.Run(tmp_path / "run").latest.load("loop")["n"] == 5
    both = run("train.py", options=["--loop", "train.py:2", "--loop", "train.py:4", "--dry-run"])
    assert "the loop is train.py:2" in both.stderr and both.stdout.endswith("run:\n  train.py:4  for j in range(3):\n")


def test_a_dry_run_shows_the_state_and_writes_nothing(run, tmp_path):
    script = "import os, sys\nrate, n, rows = 2, 0, os.walk('.')\nfor i in range(1):\n    n += rate * len(next(rows))\n"
    write(tmp_path, train=script + "    print(file=sys.stderr)")
    assert run("train.py", options=["--dry-run"]).stdout.splitlines() == [
        "Saved:",
        "  n (int), rows (generator)",
        "Settings, which stay the script's:",
        "  rate",
        "Code and outputs, which stay live:",
        "  sys",
        "Cannot be saved, so a resume is inexact:",
        "  loop.rows is a generator that belongs to os, so it begins anew at a restart. Keep its position in a "
        "variable or an attribute",
    ]
    assert not (tmp_path / "run").exists()


def test_the_check_passes_over_timings_unless_they_steer_the_weights(run, tmp_path):
    script = (
        "import time, numpy as np\nw, times = np.zeros(2), []\nfor i in range(8):\n    times.append(time.time_ns())\n"
    )
    write(tmp_path, train=script + "    w += 1")
    output = run("train.py", options=["--check"]).stdout
    assert output.startswith("Exact:") and "any two runs differ in them: loop.times." in output
    write(tmp_path, train=script + "    w += 1 + (times[-2] if i > 5 else 0)")
    output = run("train.py", options=["--check"], returncode=1).stdout
    assert output.startswith("Not deterministic") and "\n  loop.w  " in output
    assert "an option of --check" in run("train.py", options=["--at", 3], returncode=2).stderr


def test_the_check_passes_an_exact_resume_and_fails_another(run, tmp_path):
    script = (
        "import numpy as np\nw, rng = np.zeros(2), np.random.default_rng(0)\nfor i in range(20):\n    w += rng.random()"
    )
    write(tmp_path, train=script)
    assert "Exact" in run("train.py", options=["--check"]).stdout
    assert "Exact" not in run("train.py", options=["--check", "--exclude", "rng"], returncode=1).stdout
    assert not (tmp_path / "run").exists()


@pytest.mark.frameworks
def test_an_env_that_only_a_librarys_function_holds_is_found(run, tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    stepper = """
        import gymnasium as gym
        def make():
            env = gym.make("Pendulum-v1")
            env.reset(seed=0)
            return lambda: env.step([1.0])[1]
    """
    write(library, stepper=stepper)
    script = (
        "import sys, stepper\nstep, total = stepper.make(), 0\nfor i in range(int(sys.argv[1])):\n    total += step()"
    )
    write(tmp_path, train=script + "\nprint(total)")
    expected = run_python("train.py", 6, cwd=tmp_path, PYTHONPATH=str(library)).stdout
    run("train.py", 3, PYTHONPATH=str(library))
    assert run("train.py", 6, PYTHONPATH=str(library)).stdout == expected


def test_a_raised_limit_continues_a_while_that_asks_a_function(tmp_path):
    script = """
import sys
class Until:
    def __init__(self, until):
        self.until = until
    def __call__(self, step):
        return step < self.until
until, step = Until(int(sys.argv[1])), 0
while until(step):
    step += 1
    print(step)
"""
    (tmp_path / "train.py").write_text(script)
    command = ("-m", "savegame", "run", "run", "--", sys.executable, "train.py")
    outputs = [run_python(*command, limit, cwd=tmp_path).stdout.split() for limit in (2, 2, 4)]
    assert outputs == [["1", "2"], [], ["3", "4"]]
