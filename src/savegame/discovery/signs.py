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

# With these a program runs code that its imports do not show.
IMPORTING = frozenset(("instantiate", "import_module", "__import__", "get_class"))
# With these a script calls one of its functions by a name from the command line.
DISPATCHING = frozenset(("Fire", "getattr", "globals", "eval"))


class Framework(NamedTuple):
    """A library that runs the loop itself, and has an adapter."""

    title: str
    used_by: str  # a pattern for the dotted names whose use shows that the program trains with it
    method: str  # that trains
    adapter: str  # its module in savegame.integrations, and its page in the docs


FRAMEWORKS = (
    Framework("Stable-Baselines3", r"(stable_baselines3|sb3_contrib)\..*", "learn", "sb3"),
    Framework("transformers", r"(transformers|trl)\..*Trainer", "train", "transformers"),
    Framework("Lightning", r"(pytorch_)?lightning\..*Trainer", "fit", "lightning"),
    Framework("rsl_rl", r"rsl_rl\..*", "learn", "rsl_rl"),
    Framework("rl_games", r"rl_games\..*Runner", "run", "rl_games"),
    Framework("skrl", r"skrl\..*Trainer", "train", "skrl"),
    Framework("skrl", r"skrl\..*Runner", "run", "skrl"),
    Framework("TorchRL", r"torchrl\.trainers\..*", "train", "torchrl"),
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
