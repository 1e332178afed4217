"""Processes that the program starts for itself go on with their variables, their envs and their generators."""

import os
import signal
import subprocess
import sys

import pytest

from tests.shapes.rig import trial, write

pytestmark = pytest.mark.pythons

HEAD = """
import multiprocessing as mp, os, random, time
from concurrent.futures import ProcessPoolExecutor
import numpy as np
import savegame
fork = mp.get_context("fork")

class Walk:
    def __init__(self, seed):
        self.rng, self.position = np.random.default_rng(seed), np.zeros(2)

    def step(self, action):
        self.position += action * self.rng.normal(size=2)
        return self.position.sum()
"""
OVER_PIPES = """
{worker}

def main():
    ends = []
    for seed in range(2):
        here, there = fork.Pipe()
        fork.Process(target=work, args=(there, seed), daemon=True).start()
        ends.append(here)
    total = 0.0
    for step in LOOP(range(7)):
        for end in ends:
            end.send(1.0 + total / 10)
        total += sum(end.recv() for end in ends)
        tick(step, total)
main()
"""
WORKERS = {
    "an operand": """
def work(pipe, seed):
    position = float(seed)
    while True:
        position += pipe.recv()
        pipe.send(position)""",
    "an env": """
def work(pipe, seed):
    env = Walk(seed)
    while True:
        pipe.send(env.step(pipe.recv()))""",
    "episodes": """
def work(pipe, seed):
    for episode in range(100):
        env = Walk(seed + episode)
        for t in range(3):
            pipe.send(env.step(pipe.recv()) + t)""",
    "a sentinel": """
def work(pipe, seed):
    np.random.seed(seed)
    random.seed(seed)
    for action in iter(pipe.recv, None):
        pipe.send(action * np.random.normal() + random.random())""",
    "globals and a helper": """
seen = []
def next_action(pipe):
    while not pipe.poll(0.05):
        pass
    return pipe.recv()

def work(pipe, seed):
    count = 0
    def note(action):
        nonlocal count
        count += 1
        seen.append(action)
    try:
        while True:
            note(next_action(pipe))
            pipe.send(sum(seen) / 10 + count)
    finally:
        pipe.close()""",
}
PROGRAMS = {name: OVER_PIPES.format(worker=worker) for name, worker in WORKERS.items()}
PROGRAMS["a subclass and queues"] = """
class Actor(fork.Process):
    def __init__(self, seed):
        super().__init__(daemon=True)
        self.env, self.tasks, self.results = Walk(seed), fork.Queue(), fork.SimpleQueue()

    def run(self):
        while True:
            self.results.put(self.env.step(self.tasks.get()))

actors = [Actor(seed) for seed in range(2)]
for actor in actors:
    actor.start()
for step in LOOP(range(7)):
    for actor in actors:
        actor.tasks.put(step)
    tick(step, [actor.results.get() for actor in actors])
"""
PROGRAMS["a pool with an env"] = """
def set_up():
    global env
    env = Walk(0)
    np.random.seed(1)

def rollout(action):
    return env.step(action) + np.random.normal()

pool, total = fork.Pool(1, set_up), 0.0
for step in LOOP(range(7)):
    total += sum(pool.map(rollout, [1.0, step]))
    tick(step, total)
"""
PROGRAMS["an executor that forks in the loop"] = """
np.random.seed(0)
scale, table = 1.0, {"offset": 0.0}

def rollout(action):
    return scale * action + table["offset"] + np.random.normal()

pool, total = ProcessPoolExecutor(1, fork), 0.0
for step in LOOP(range(7)):
    scale, table["offset"] = scale * 2, np.random.normal()
    total += pool.submit(rollout, step).result()
    tick(step, total)
pool.shutdown()
"""
PROGRAMS["a pool for each pass"] = """
def rollout(seed):
    return Walk(seed).step(1.0)

total = 0.0
for step in LOOP(range(4)):
    with fork.Pool(2) as pool:
        total += sum(pool.map(rollout, [step, step + 1]))
    tick(step, total)
"""


@pytest.mark.parametrize("name", PROGRAMS)
def test_workers_go_on(tmp_path, name):
    assert len(trial(tmp_path, HEAD + PROGRAMS[name], strides=(2,)).assert_exact().starts) > 2


@pytest.mark.parametrize(
    ("worker", "body", "said"),
    [
        ("while True: pipe.send(pipe.recv() + 1)", "here.send(step)", "has a message that is yet to be read"),
        (
            "held = open(__file__)\n    while True: pipe.send(held.read(pipe.recv()))",
            "here.send(1); here.recv()",
            "held",
        ),
    ],
)
def test_what_cannot_be_saved_is_named(tmp_path, worker, body, said):
    source = f"""
def work(pipe):
    {worker}
here, there = fork.Pipe()
fork.Process(target=work, args=(there,), daemon=True).start()
for step in LOOP(range(4)):
    {body}
    tick(step)
"""
    last = trial(tmp_path, HEAD + source, strides=(2, 0)).starts[-1]["stderr"]
    assert "inexact" in last and said in last


WHOLE_JOB = """
def work(pipe, rate):
    env = Walk(0)
    for action in iter(pipe.recv, None):
        pipe.send(env.step(action) * rate)

def rollout(action):
    global env
    env = globals().get("env") or Walk(1)
    return env.step(action)

if __name__ == "__main__":
    context = mp.get_context(os.environ["METHOD"])
    here, there = context.Pipe()
    worker = context.Process(target=work, args=(there, float(os.environ.get("RATE", 1))))
    worker.start()
    with ProcessPoolExecutor(1, context) as pool:
        total = 0.0
        for step in LOOP(range(6)):
            if step == 2 and "STOP" in os.environ:
                os.killpg(0, 15)
                time.sleep(0.1)
            here.send(1.0)
            reward = here.recv()
            total += reward + pool.submit(rollout, 1.0).result()
    here.send(None)
    worker.join()
    print(total, reward)
"""


def start(folder, *command, **variables):
    options = {"cwd": folder, "capture_output": True, "text": True, "start_new_session": True, "timeout": 120}
    return subprocess.run([sys.executable, *command], env={**os.environ, **variables}, **options)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_signal_to_the_whole_job_under_savegame_run(tmp_path, method):
    write(tmp_path, (HEAD + WHOLE_JOB).replace("import savegame\n", ""), "run")
    command = ("-m", "savegame", "run", "run", "--", sys.executable, "train.py")
    stopped = start(tmp_path, *command, METHOD=method, STOP="1")
    assert stopped.returncode == 128 + signal.SIGTERM, stopped.stderr
    resumed = start(tmp_path, *command, METHOD=method)
    assert resumed.stdout == start(tmp_path, "straight.py", METHOD=method).stdout != "", resumed.stderr
    assert "step 3" in resumed.stderr and "inexact" not in resumed.stderr


def test_an_edited_argument_of_a_worker_holds(tmp_path):
    write(tmp_path, HEAD + WHOLE_JOB, "resumable")
    start(tmp_path, "train.py", METHOD="fork", STOP="1")
    resumed = start(tmp_path, "train.py", METHOD="fork", RATE="0")
    assert float(resumed.stdout.split()[1]) == 0, resumed.stderr


TERMINATING = """
import signal

def work(pipe, way):
    if way == "tidy":
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
    pipe.send(None)
    time.sleep(60)

for step, way in LOOP(enumerate(["plain", "tidy"])):
    here, there = fork.Pipe()
    worker = fork.Process(target=work, args=(there, way))
    worker.start(), here.recv(), worker.terminate(), worker.join()
    print(worker.exitcode)
    del here, there, worker
"""


def test_terminate_acts_as_without_savegame(tmp_path):
    write(tmp_path, HEAD + TERMINATING, "resumable")
    assert start(tmp_path, "train.py").stdout.split() == ["-15", "7"]
