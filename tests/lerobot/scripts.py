"""What the tests run in other processes, which are forks of a server that has imported LeRobot."""

import errno
import functools
import itertools
import os
import runpy
import signal
import sys
import time

import draccus
import gymnasium
import numpy as np
from draccus.wrappers import docstring
from lerobot.datasets import LeRobotDataset
from lerobot.scripts import lerobot_train as script

import savegame
from savegame.store import fs

# Collecting the help texts is most of what a short run costs, so the server does it once.
docstring.get_attribute_docstring = functools.cache(docstring.get_attribute_docstring)
draccus.argparsing.ArgumentParser(script.TrainPipelineConfig)


class Drift(gymnasium.Env):
    """Has the interface of PushT, and fits the datasets of `record`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    action_space = gymnasium.spaces.Box(-100, 100, (2,))
    observation_space = gymnasium.spaces.Dict(
        agent_pos=action_space,
        environment_state=action_space,
        pixels=gymnasium.spaces.Box(0, 255, (40, 40, 3), np.uint8),
    )

    def __init__(self, render_mode, **options):
        self.render_mode = render_mode

    def _observe(self):
        return {
            "pixels": self.render(),
            "agent_pos": self.np_random.random(2, np.float32),
            "environment_state": np.ones(2, np.float32),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {"is_success": False}

    def step(self, action):
        return self._observe(), float(action.sum()), False, False, {"is_success": False}

    def render(self):
        return np.zeros((40, 40, 3), np.uint8)


gymnasium.register("gym_pusht/PushT-v0", Drift)


def record(root, camera):
    """Three episodes of seven frames."""
    vector = {"dtype": "float32", "shape": (2,), "names": ["x", "y"]}
    features = dict.fromkeys(("action", "observation.state", "observation.environment_state"), vector)
    image = {"dtype": "image", "shape": (40, 40, 3), "names": ["height", "width", "channels"]}
    cameras = {"observation.images.top": image} if camera else {}
    dataset = LeRobotDataset.create("local/toy", fps=10, root=root, features=features | cameras, use_videos=False)
    random = np.random.default_rng(0)
    for _ in range(3):
        for _ in range(7):
            frame = {name: random.random(2, np.float32) for name in features}
            frame |= {name: random.integers(256, size=(40, 40, 3), dtype=np.uint8) for name in cameras}
            dataset.add_frame({**frame, "task": "push"})
        dataset.save_episode()
    dataset.finalize()


def plain(arguments):
    sys.argv = ["lerobot-train", *arguments]
    script.main()


def train(arguments, stop=None):
    """`stop` is a signal's name, the update of this start during which it comes, and a step that is saved by then."""
    if stop:
        _signal_during_update(_directory(arguments), *stop)
    sys.argv = ["savegame", *arguments]
    runpy.run_module("savegame.integrations.lerobot", run_name="__main__")


def _count(name):
    """Counts the calls of this start, on `sys`, where no checkpoint reaches."""
    return next(vars(sys).setdefault(name, itertools.count(1)))


def _directory(arguments):
    return next(word.partition("=")[2] for word in arguments if word.startswith("--output_dir="))


def _signal_during_update(directory, name, update, saved):
    original = script.update_policy

    def update_policy(*arguments, **options):
        if _count("updates") == update:
            while saved and saved not in [one.step for one in savegame.Run(directory).checkpoints]:
                time.sleep(0.01)
            os.killpg(0, signal.Signals[name])  # a scheduler signals the loader's workers too
        return original(*arguments, **options)

    script.update_policy = update_policy


def train_killed_in_export(arguments, export):
    """Killed when that export has written its weights, and nothing has been renamed."""
    from lerobot.policies import PreTrainedPolicy

    original = PreTrainedPolicy._save_pretrained

    def save(policy, folder):
        original(policy, folder)
        if _count("exports") == export:
            os.kill(os.getpid(), signal.SIGKILL)

    PreTrainedPolicy._save_pretrained = save
    train(arguments)


def train_without_fsync(arguments):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, "this filesystem cannot sync")

    os.fsync = fs.fsync = refuse
    train(arguments)


def train_edited_lerobot(arguments, old, new):
    """With a LeRobot whose script has that edit."""
    with open(script.__file__) as file:
        source = file.read()
    assert old in source
    exec(compile(source.replace(old, new), script.__file__, "exec"), vars(script))
    train(arguments)


def act(folder):
    """Load a model as LeRobot's evaluation does, and print an action."""
    import torch
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, strict=True)
    before, after = make_pre_post_processors(config, pretrained_path=folder)
    observation = {name: torch.ones(1, *feature.shape) for name, feature in config.input_features.items()}
    torch.manual_seed(0)
    print("action", after(policy.select_action(before(observation))).tolist())


def on_two_ranks(port, function, *arguments):
    """With the environment that torchrun gives its processes."""
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    child = os.fork()
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), "0" if child else "1"))
    try:
        globals()[function](*arguments)
    finally:
        status = os.waitpid(child, 0)[1] if child else 0
    assert status == 0


def train_diverging(arguments, update):
    """From that update of this start on, a weight is NaN."""
    original = script.update_policy

    def update_policy(metrics, policy, *others, **options):
        result = original(metrics, policy, *others, **options)
        if _count("updates") == update:
            next(policy.parameters()).data.fill_(np.nan)
        return result

    script.update_policy = update_policy
    train(arguments)


def train_printing_rates(arguments):
    """The rate with which each update begins."""
    original = script.update_policy

    def update_policy(metrics, policy, batch, optimizer, *others, **options):
        print(f"rate={optimizer.param_groups[0]['lr']!r}")
        return original(metrics, policy, batch, optimizer, *others, **options)

    script.update_policy = update_policy
    train(arguments)
