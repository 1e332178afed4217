"""Measurements that are not a comparison of all tools."""

import collections
import copy
import json
import multiprocessing
import pickle
import statistics
import subprocess
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import savegame
from benchmarks import (
    common,
    discovery,
    first_save,
    jax_processes,
    lora,
    machine,
    objects,
    report,
    shapes,
    shifting,
    simulators,
    slow,
    workloads,
)
from benchmarks.machine import STAGING_BYTES
from savegame.snapshot.audit import FULL_AUDITS


def idle_step(folder):
    with savegame.Checkpointer(folder / "step", {}) as ckpt:
        ckpt.resume()
        times = timeit.repeat("step(5)", globals={"step": ckpt.step}, number=200_000, repeat=7)
        ckpt.save(5)
    return {"seconds": statistics.median(times) / 200_000}


def transitions(folder):
    """A deque of 100,000 tuples, 1% new between saves, beside pickle."""
    results = {}
    for name, array in (("arrays", np.array), ("tensors", torch.tensor)):
        rng, rows = np.random.default_rng(0), collections.deque(maxlen=100_000)

        def add(count, array=array, rng=rng, rows=rows):
            for row in rng.random((count, 17), np.float32):
                rows.append((array(row[:8]), int(row[16] * 4), float(row[16]), array(row[8:16]), bool(row[0] < 0.01)))

        def dump(rows=rows):
            with open(folder / "rows.pkl", "wb") as file:
                pickle.dump(rows, file, pickle.HIGHEST_PROTOCOL)

        def undump():
            with open(folder / "rows.pkl", "rb") as file:
                return pickle.load(file)

        add(100_000)
        times = collections.defaultdict(list)
        with savegame.Checkpointer(folder / name, {"rows": rows}) as ckpt:
            for step in range(ckpt.resume(), 3 if name == "arrays" else 1):  # pickling tensors takes half a minute
                add(1000)
                times["stall"].append(machine.timed(lambda: ckpt.save(step)))  # noqa: B023
                ckpt.wait()
                times["pickle stall"].append(machine.timed(dump))
                common.sync_tree(folder), common.evict(folder)
                for title, load in (("restore", lambda: savegame.load(ckpt.directory)), ("pickle restore", undump)):
                    start, loaded = time.perf_counter(), load()
                    times[title].append(time.perf_counter() - start)
                    del loaded
        results[name] = {title: statistics.median(seconds) for title, seconds in times.items()}
    return results


def vector_env(folder, count=512):
    """The stall of a later save, beside pickling the envs."""
    envs, stalls, dumps = gym.make_vec("CartPole-v1", count, vectorization_mode="sync"), [], []
    envs.reset(seed=0)
    with savegame.Checkpointer(folder, {"envs": envs}) as ckpt:
        for step in range(ckpt.resume(), 15):
            envs.step(np.zeros(count, int))
            stalls.append(machine.timed(lambda: ckpt.save(step)))  # noqa: B023
            ckpt.wait()
            dumps.append(machine.timed(lambda: pickle.dumps(envs.envs, 5)))
    return {"stall": statistics.median(stalls), "dumps": statistics.median(dumps), "count": count}


def _ring_of(folder, nbytes):
    workload = workloads.Replay(workloads.float_rows(), nbytes, new_rows=2600).fill()  # 8 MB
    workload.advance()
    before, stalls, memory = machine.resident(), [], 0
    with savegame.Checkpointer(folder, workload.items(ring=True), staging_bytes=STAGING_BYTES) as ckpt:
        for step in range(ckpt.resume(), FULL_AUDITS + 15):
            memory = max(memory, machine.peak() - before)
            workload.advance()
            stalls.append(machine.timed(lambda: ckpt.save(step)))  # noqa: B023
            ckpt.wait()
        common.evict(folder)
        restore = machine.timed(ckpt.resume)
    memory = max(memory, machine.peak() - before)
    return {"first": stalls[0], "stall": statistics.median(stalls[FULL_AUDITS:]), "restore": restore, "memory": memory}


def ring_scaling(folder):
    """Each size in a new process, for a clean account of memory."""
    results = {}
    for name, nbytes in (("0.8 GB", 8 * 10**8), ("8 GB", 8 * 10**9)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(_ring_of, folder / name, nbytes).result()
    return results


class Dqn:
    """The Nature DQN on Breakout: an update of 32 rows at every fourth step."""

    def __init__(self, replay):
        self.replay, self.env, self.rng = replay, workloads.atari_env(), np.random.default_rng(0)
        convolutions = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3)]
        head = [nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 4)]
        self.policy = nn.Sequential(*convolutions, *head)
        self.target, self.optimizer = copy.deepcopy(self.policy), torch.optim.Adam(self.policy.parameters(), 1e-4)
        self.obs = self.env.reset(seed=0)[0]

    def state(self):
        items = {name: getattr(self, name) for name in ("policy", "target", "optimizer", "env", "rng")}
        return {**items, "obs": savegame.attrs(self, "obs"), "replay": self.replay.items(ring=True)["replay"]}

    def step(self):
        replay, arrays = self.replay, self.replay.arrays
        with torch.no_grad():
            greedy = int(self.policy(torch.from_numpy(self.obs)[None] / 255).argmax())
        action = int(self.rng.integers(4)) if self.rng.random() < 0.1 else greedy
        self.obs, reward, done, cut, _ = self.env.step(action)
        for name, value in (("obs", self.obs), ("action", action), ("reward", reward), ("done", done)):
            arrays[name][replay.written % replay.capacity] = value
        replay.written += 1
        if done or cut:
            self.obs = self.env.reset()[0]
        if replay.written % 4 == 0:
            rows = self.rng.integers(1, replay.capacity, 32)
            after = {name: torch.from_numpy(array[rows]) for name, array in arrays.items()}
            with torch.no_grad():
                goal = after["reward"] + 0.99 * (1 - after["done"]) * self.target(after["obs"] / 255).max(1).values
            values = self.policy(torch.from_numpy(arrays["obs"][rows - 1]) / 255).gather(1, after["action"][:, None])
            self.optimizer.zero_grad()
            nn.functional.smooth_l1_loss(values[:, 0], goal).backward()
            self.optimizer.step()
        if replay.written % 1000 == 0:
            self.target.load_state_dict(self.policy.state_dict())


def _rate(*windows):
    steps, seconds = map(sum, zip(*windows, strict=True))
    return steps / seconds


def training(folder, periods=60):
    """Steps a second over periods of 5 s, each with one save, beside the rate of their four seconds without it.

    The save's second is the middle one, which cancels drift, and it lasts until the background work is over.
    """
    torch.set_flush_denormal(True)  # or Adam's decaying moments slow the later windows down
    agent, step, rates = Dqn(workloads.atari_replay()), 0, []
    with savegame.Checkpointer(folder / "training", agent.state(), every=None) as ckpt:
        ckpt.resume()

        def window(save, seconds):
            nonlocal step
            start, first = time.perf_counter(), step
            if save:
                ckpt.save(step)
            while time.perf_counter() - start < seconds or step % 4:
                agent.step()
                step += 1
                ckpt.step(step)
            ckpt.wait()
            return step - first, time.perf_counter() - start

        for _ in range(FULL_AUDITS + 1):
            window(True, 1)
        for _ in range(periods):
            before, saving, after = window(False, 2), window(True, 1), window(False, 2)
            rates.append({False: _rate(before, after), True: _rate(before, saving, after)})
        ckpt.save(step)
    losses = [1 - rate[True] / rate[False] for rate in rates]
    return {
        "without": statistics.mean(rate[False] for rate in rates),
        "with": statistics.mean(rate[True] for rate in rates),
        "loss": statistics.mean(losses),
        "error": statistics.stdev(losses) / len(losses) ** 0.5,
    }


def jax_arrays(folder):
    """In a new interpreter, which has no torch, and in which JAX takes a GPU if it has one."""
    command = [sys.executable, "-m", "benchmarks.jax_arrays", "--json", "--folder", folder, *report.BESIDE_ORBAX]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


CASES = {
    "training": training,
    "step": idle_step,
    "discovery": discovery.discovery,
    "simulators": simulators.simulators,
    "first": first_save.first_saves,
    "envs": vector_env,
    "deque": transitions,
    "objects": objects.many_objects,
    "shapes": shapes.shapes,
    "scaling": ring_scaling,
    "shifting": shifting.shifting_buffers,
    "lora": lora.lora,
    "slow": slow.slow_filesystem,
    "jax": jax_arrays,
    "hosts": jax_processes.measure,
}
