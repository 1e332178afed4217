"""Each remedy is read out of its message and followed: as arguments, and as flags of `savegame run`."""

import sys
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

import savegame
from savegame.integrations import Adapter
from savegame.policy import spelling
from tests.advice import flags_in, followed, options_in
from tests.support import assert_same, flip_bit, run_python


def start(directory, state, train=None, **options):
    """Resume, or on a new run train. Either way the result must be fit to save."""
    health = {"check_health": options.pop("check_health", True)}
    with savegame.Checkpointer(directory, state, **health) as ckpt:
        step = ckpt.resume(**options)
        if train:
            train(state)
        ckpt.save(step + 1)
    return state


def network(outputs=2, extra=False):
    policy = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, outputs))
    if extra:
        policy.append(torch.nn.Linear(outputs, outputs))
    return {"policy": policy, "optimizer": torch.optim.Adam(policy.parameters())}


def learn(state):
    state["optimizer"].zero_grad()
    state["policy"](torch.ones(3)).sum().backward()
    state["optimizer"].step()


def test_a_new_head_keeps_the_trunk_and_its_slots(tmp_path):
    saved = start(tmp_path, network(), learn)
    options, live = followed(lambda **options: start(tmp_path, network(5), **options))
    assert sorted(options["skip"]) == ["optimizer.state.2", "optimizer.state.3", "policy.1.bias", "policy.1.weight"]
    assert_same(live["policy"][0].weight, saved["policy"][0].weight)
    assert_same(*(one["optimizer"].state_dict()["state"][0] for one in (live, saved)))
    start(tmp_path, network(5), learn)
    learn(live)


def test_one_remedy_has_all_that_is_needed_and_what_was_given(tmp_path):
    saved = start(tmp_path, {**network(), "old": {}, "older": {}}, learn)

    def again(skip=("older",), **options):
        return start(tmp_path, {**network(extra=True), "added": {}}, skip=skip, **options)

    options, live = followed(again)
    assert sorted(options["skip"]) == ["old", "older", "optimizer"]
    assert sorted(options["allow_new"]) == ["added", "policy.2.bias", "policy.2.weight"]
    assert_same(live["policy"][1].weight, saved["policy"][1].weight)
    learn(live)


class Buffer:
    def __init__(self, envs, rows=8):
        self.obs, self.rewards = np.zeros((rows, envs, 2)), np.zeros((rows, envs))
        self.position, self.is_full, self.rng = 0, False, np.random.default_rng(0)


class Agent:
    def __init__(self, envs, rows=8):
        self.weights, self.updates, self.hidden = np.zeros((4, 2)), 0, np.zeros((envs, 2))
        self.buffer = Buffer(envs, rows)


def act(state):
    agent = state["agent"]
    agent.weights += 1
    agent.buffer.obs[:] = np.random.default_rng(0).random(agent.buffer.obs.shape)
    agent.buffer.rewards += 1
    agent.updates, agent.buffer.position = agent.updates + 1, agent.buffer.position + 5


def test_a_buffer_goes_with_its_cursor_and_the_agent_stays(tmp_path):
    start(tmp_path, {"agent": Agent(4)}, act)
    _, live = followed(lambda **options: start(tmp_path, {"agent": Agent(6)}, **options))
    agent = live["agent"]
    assert agent.weights.all() and agent.updates == 1
    assert (agent.hidden.shape, agent.buffer.obs.shape, agent.buffer.position) == ((6, 2), (8, 6, 2), 0)


def test_only_the_members_of_a_tuple_that_differ_are_skipped(tmp_path):
    def state(envs):
        return {"loop": {"carry": (np.zeros(3), np.zeros((envs, 2)), np.zeros(envs), 0)}}

    def train(state):
        state["loop"]["carry"] = tuple(one + 1 for one in state["loop"]["carry"])

    start(tmp_path, state(4), train)
    options, live = followed(lambda **options: start(tmp_path, state(6), **options))
    assert options == {"skip": ["loop.carry.1", "loop.carry.2"]}
    assert_same(live["loop"]["carry"], (np.ones(3), np.zeros((6, 2)), np.zeros(6), 1))


def test_a_loader_that_raises_is_named_by_its_path(tmp_path):
    class Picky:
        def __init__(self, size):
            self.size = size

        def state_dict(self):
            return {"size": self.size}

        def load_state_dict(self, state):
            assert state["size"] == self.size, "another size"

    def again(size, train=None, **options):
        return start(tmp_path, {"agent": SimpleNamespace(w=np.zeros(2), memory=Picky(size))}, train, **options)

    again(1, lambda state: state["agent"].w.fill(1))
    options, live = followed(partial(again, 2, settings="saved"))
    assert options == {"skip": ["agent.memory"]} and live["agent"].w.all()


def test_all_damage_is_in_one_remedy_and_a_buffer_goes_whole(tmp_path, tiny_parts):
    def state():
        return {"agent": Agent(4, 200), "frozen": torch.nn.Linear(2, 2)}

    start(tmp_path, state(), act)
    folder = savegame.Run(tmp_path).latest.path
    flip_bit(next(folder.rglob("buffer.obs-*")))
    flip_bit(folder / "frozen.safetensors")
    options, live = followed(lambda **options: start(tmp_path, state(), **options), savegame.CorruptCheckpointError)
    agent = live["agent"]
    assert "frozen" in options["skip"] and agent.weights.all() and agent.updates == 1
    assert not agent.buffer.rewards.any() and agent.buffer.position == 0


def test_a_run_with_only_unhealthy_checkpoints(tmp_path):
    start(tmp_path, network(), lambda state: state["policy"][0].bias.data.fill_(torch.inf))
    _, live = followed(lambda **options: start(tmp_path, network(), **options), savegame.CorruptCheckpointError)
    assert live["policy"][0].bias.isinf().all()


def test_an_adapters_command_spells_its_own_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(spelling, "command", None)
    start(tmp_path, {"a": np.zeros(1)})
    adapter = Adapter(tmp_path)
    adapter.flag_prefix = "--savegame."
    with pytest.raises(savegame.StateMismatchError, match=r"""'--savegame.skip=\["a"\]'"""):
        adapter.open({"a": np.zeros(2)})


def one_env():
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")))


def around(count):
    envs = gym.make_vec("Pendulum-v1", count, vectorization_mode="sync")
    wrappers = gym.wrappers.vector
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs)))


VECTORS = {
    "around": around,
    "in each": lambda count: gym.vector.SyncVectorEnv([one_env] * count),
    "in workers": lambda count: gym.vector.AsyncVectorEnv([one_env] * count, context="fork"),
}


@pytest.mark.parametrize("counts", [(2, 3), (3, 1)])
@pytest.mark.parametrize("make", VECTORS.values(), ids=VECTORS)
def test_another_number_of_envs_keeps_the_weights_the_optimizer_and_the_normalisers(tmp_path, make, counts):
    def again(count, train=None, **options):
        envs = make(count)
        opened.append(envs)
        return start(tmp_path, {**network(), "envs": envs, "loop": {"obs": envs.reset(seed=0)[0]}}, train, **options)

    def train(state):
        for _ in range(3):
            state["loop"]["obs"] = state["envs"].step(state["envs"].action_space.sample())[0]
            learn(state)

    def moments(envs):
        if make is around:
            return [[vars(envs.env.obs_rms), vars(envs.return_rms)]]
        return [list(map(vars, pair)) for pair in zip(envs.call("obs_rms"), envs.call("return_rms"), strict=True)]

    opened = []
    try:
        saved = again(counts[0], train)
        _, live = followed(partial(again, counts[1]))
        assert_same(dict(live["policy"].state_dict()), dict(saved["policy"].state_dict()))
        assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())
        then, now = moments(saved["envs"]), moments(live["envs"])
        assert_same(now, [then[index % len(then)] for index in range(len(now))])
        train(live)
    finally:
        for envs in opened:
            envs.close()


SCRIPT = """
import ast, os, sys
import numpy as np, savegame
edit, until = sys.argv[1], int(sys.argv[2])
rng = np.random.default_rng(0)
w, obs, data = np.zeros(3), np.zeros((8 if edit == "envs" else 4, 2)), rng.normal(size=200_000)
rows, alias, odd = [], data, {"it's a key": np.zeros(len(obs))}
if edit in ("layer", "healthy", "unhealthy"):
    import torch
    net = torch.nn.Sequential(*[torch.nn.Linear(1, 1) for _ in range(1 + (edit == "layer"))])
else:
    net = None
for step in LOOP:
    w += 1 + 0 * data[step] + 0 * alias[step]
    obs = obs + 1
    odd["it's a key"] += 1
    rows += [(float(x), step) for x in rng.random(70_000 if step == 0 else 1)]
    if net is not None and edit == "unhealthy":
        net[0].bias.data.fill_(float("inf"))
print(int(w[0]))
"""


def damage(pattern):
    def damage_all(run):
        files = {file.stat().st_ino: file for file in run.rglob(pattern)}
        assert files
        for file in files.values():
            flip_bit(file)

    return damage_all


CASES = {  # the first start's edit, what happens then, the second start's edit, and the advice
    "more envs": ("none", None, "envs", {"skip": ["loop.obs", "loop.odd"]}),
    "a new layer": ("healthy", None, "layer", {"allow_new": ["net.1.bias", "net.1.weight"]}),
    "a damaged array with two names": ("none", damage("alias-00000.*"), "none", {"skip": ["loop.alias", "loop.data"]}),
    "a damaged column": ("none", damage("*float*"), "none", {"skip": ["loop.rows"]}),
    "unhealthy": ("unhealthy", None, "unhealthy", {"check_health": False}),
}


@pytest.mark.parametrize("as_flags", [False, True], ids=["arguments", "flags"])
@pytest.mark.parametrize(("first", "event", "second", "advised"), CASES.values(), ids=CASES)
def test_a_script_goes_on_with_its_weights(tmp_path, as_flags, first, event, second, advised):
    given = "savegame.resumable(range(until), 'run', **ast.literal_eval(os.environ['OPTIONS']))"
    (tmp_path / "train.py").write_text(SCRIPT.replace("LOOP", "range(until)" if as_flags else given))

    def run(edit, until, remedy="", returncode=0):
        flags, options = (flags_in(remedy), {}) if as_flags else ([], options_in(remedy))
        command = ["-m", "savegame", "run", "run", *flags, "--", sys.executable] if as_flags else []
        return run_python(*command, "train.py", edit, until, cwd=tmp_path, returncode=returncode, OPTIONS=repr(options))

    run(first, 2)
    if event:
        event(tmp_path / "run")
    message = run(second, 3, returncode=1).stderr.rpartition("savegame.errors.")[2]
    assert run(second, 3, message).stdout.strip() == "3", message
    if advised and not as_flags:
        found = options_in(message)
        assert {name: one and sorted(one) for name, one in found.items()} == advised
