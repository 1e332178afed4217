"""The names in libraries by which the search tells what a loop does. No name that the user chooses is among them."""

from __future__ import annotations

import re
from typing import NamedTuple

# These return a function that takes gradients.
DIFFERENTIATING = frozenset(("grad", "value_and_grad", "grad_and_value", "filter_grad", "filter_value_and_grad"))
GRADIENTS = DIFFERENTIATING | {"backward", "zero_grad", "apply_updates", "apply_gradients", "GradientTape"}
STEPS = frozenset(("step", "step_async", "ask", "tell"))  # of an env, an optimizer or a search

# The functions given to these run under a trace, or are compiled, so Python's loops in them are no place to save.
SCANS = frozenset(("scan", "fori_loop", "while_loop"))
TRACING = frozenset(
    (
        *(*SCANS, *DIFFERENTIATING, "jit", "pjit", "filter_jit", "vmap", "filter_vmap", "pmap", "shard_map", "cond"),
        *("callback", "io_callback", "pure_callback", "njit"),
    )
)
TRACING_PACKAGES = frozenset(("jax", "flax", "equinox", "numba"))
STARTING = frozenset(("Process", "Thread", "spawn", "start_processes"))  # the function given to these runs elsewhere
OF_ENVS = frozenset(("reset", "step"))  # a loop in such a method, as in a frame skip, is part of the env

# A loop that asks with one of the first, and calls nothing but these, looks for a path, as for a folder that is free.
ASKING = frozenset(("exists", "lexists", "isdir", "isfile", "is_dir", "is_file", "mkdir", "makedirs"))
OF_PATHS = ASKING | {
    *("join", "joinpath", "Path", "dirname", "abspath", "with_name", "with_suffix"),
    *("str", "format", "zfill", "print", "range", "count"),
}

# With these a program runs code that its imports do not show.
IMPORTING = frozenset(("instantiate", "import_module", "__import__", "get_class"))
# With these a script calls one of its functions by a name from the command line.
DISPATCHING = frozenset(("Fire", "getattr", "globals", "eval"))


class Framework(NamedTuple):
    """A library that runs the loop itself, and has an adapter."""

    title: str
    adapter: str  # its module in savegame.integrations
    classes: tuple[str, ...]  # as "module:name". Every trainer inherits from one.
    entry: str  # the method of those that trains
    # What shows in a program's source that it trains with this: a pattern for dotted names, and a method that it calls.
    signs: tuple[tuple[str, str], ...]


FRAMEWORKS = (
    Framework(
        "Stable-Baselines3",
        "sb3",
        ("stable_baselines3.common.base_class:BaseAlgorithm",),
        "learn",
        ((r"(stable_baselines3|sb3_contrib)\..*", "learn"),),
    ),
    Framework(
        "transformers",
        "transformers",
        ("transformers.trainer:Trainer",),
        "train",
        ((r"(transformers|trl)\..*Trainer", "train"),),
    ),
    Framework(
        "Lightning",
        "lightning",
        ("lightning.pytorch.trainer.trainer:Trainer", "pytorch_lightning.trainer.trainer:Trainer"),
        "fit",
        ((r"(pytorch_)?lightning\..*Trainer", "fit"), (r"(pytorch_)?lightning\..*LightningCLI", "LightningCLI")),
    ),
    Framework(
        "rsl_rl", "rsl_rl", ("rsl_rl.runners.on_policy_runner:OnPolicyRunner",), "learn", ((r"rsl_rl\..*", "learn"),)
    ),
    Framework(
        "rl_games",
        "rl_games",
        ("rl_games.interfaces.base_algorithm:BaseAlgorithm",),
        "train",
        ((r"rl_games\..*Runner", "run"),),
    ),
    Framework(
        "skrl",
        "skrl",
        ("skrl.trainers.torch.base:Trainer",),
        "train",
        ((r"skrl\.trainers\.torch\..*Trainer", "train"), (r"skrl\.utils\.runner\.torch\..*Runner", "run")),
    ),
    Framework(
        "TorchRL", "torchrl", ("torchrl.trainers.trainers:Trainer",), "train", ((r"torchrl\.trainers\..*", "train"),)
    ),
)
# They have an adapter, or are large and run nobody's training.
NOT_SEARCHED = TRACING_PACKAGES | {
    *("stable_baselines3", "sb3_contrib", "transformers", "trl", "lightning", "pytorch_lightning", "rsl_rl"),
    *("rl_games", "skrl", "torchrl", "tensordict", "torch", "torchvision", "tensorflow", "optax", "numpy", "scipy"),
    *("pandas", "matplotlib", "seaborn", "sklearn", "gym", "gymnasium", "mujoco", "dm_control", "hydra", "omegaconf"),
    *("wandb", "tensorboard", "tqdm", "rich", "tyro", "click", "absl", "yaml"),
}

_GRADIENT_CALL = re.compile(r"(backward|grad|apply_updates|apply_gradients|GradientTape)\(")
_STEP = re.compile(r"\.(step|ask|tell)\b")


def mentions_steps(text: str) -> bool:
    return _STEP.search(text) is not None


def mentions_gradients(text: str) -> bool:
    return _GRADIENT_CALL.search(text.replace("no_grad(", "")) is not None
