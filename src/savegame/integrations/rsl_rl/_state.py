"""The items of a runner."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict

from savegame import Ring, attrs, inexact, per_rank
from savegame.integrations import Written, all_but, clear_unwritten, gaps_in, how_saved, require, rest_of

log = logging.getLogger("savegame")

FRAMEWORK = "rsl-rl-lib"

# By class name, since not every version has every algorithm.
_COUNTERS = {
    "PPO": ("learning_rate",),
    "Distillation": ("num_updates", "teacher_loaded"),
    "SAC": ("learning_rate", "num_env_steps", "num_critic_updates", "_num_steps_since_update", "_actor_loaded"),
}
_DERIVED = ("_discounts", "_bin_values", "_noise_repeat_cdf", "intrinsic_rewards")
_LEFT_OUT = (
    *(*_DERIVED, "device", "symmetry", "transition", "_act_graphs", "_process_env_step_graph", "_update_graphs"),
    *("storage", "last_student_hidden_state", "_actor_batch_norms", "_critic_batch_norms", "_target_batch_norms"),
)
_ROWS = ("observations", "next_observations", "actions", "rewards", "dones", "terminated")
_CURSOR = ("step", "num_steps", "num_slots", "_step_tensor", "_num_steps_tensor")
_STATISTICS = ("tot_time", "step_buffers", "length_buffer", "cur_step_sums", "cur_episode_length", "_pending_sums")
_ENV_SETTINGS = ("cfg", "device", "num_envs", "num_actions", "extras")


class RunnerState:
    """The items of one runner, for all its calls of `learn`. Make it before the first."""

    def __init__(self, runner: Any, *, ring: bool) -> None:
        self._runner, self._ring = runner, ring
        self._counters = [name for base in type(runner.alg).__mro__ for name in _COUNTERS.get(base.__name__, ())]
        self.observations = _Observations()
        self.replay: _LazyBuffer | None = None
        self._env_tensors = {name: value for name, value in vars(runner.env).items() if torch.is_tensor(value)}
        # All of the algorithm that no other item has, such as the counters and buffers of a subclass.
        self._rest = rest_of(runner.alg, *self._counters, *_LEFT_OUT, where=lambda _, value: not _is_elsewhere(value))

    def items(self) -> dict[str, Any]:
        runner, alg, counters = self._runner, self._runner.alg, self._counters
        require(alg, *counters, "storage", framework=FRAMEWORK)
        shared = {
            **_networks(alg),
            **{name: value for name, value in vars(alg).items() if isinstance(value, torch.optim.Optimizer)},
            "counters": attrs(runner, "current_learning_iteration"),
        }
        own: dict[str, Any] = {
            "algorithm": all_but(
                alg, where=lambda name, value: name in counters or (torch.is_tensor(value) and name not in _DERIVED)
            ),
            "env": {
                "simulator": _env_item(runner.env),
                "observations": self.observations,
                "memory": [attrs(module, "hidden_state") for module in _recurrent_modules(alg)],
                "student_memory": all_but(alg, where=lambda name, _: name == "last_student_hidden_state"),
            },
            "adjusted": self._rest,
            "statistics": all_but(runner.logger, where=lambda name, _: name in _STATISTICS),
        }
        if getattr(alg, "rnd", None):
            require(alg, "rnd.optimizer", "rnd.update_counter", framework=FRAMEWORK)
            shared["rnd_optimizer"] = alg.rnd.optimizer
            own["rnd_progress"] = [attrs(alg.rnd, "update_counter")]
            if alg.rnd.reward_normalization:
                require(alg, "rnd.reward_normalizer.disc_avg.avg", framework=FRAMEWORK)
                own["rnd_progress"].append(attrs(alg.rnd.reward_normalizer.disc_avg, "avg"))
        if "num_env_steps" in counters:  # an on-policy algorithm's storage is empty between iterations
            own["replay"] = self._replay()
        return {**shared, **{name: per_rank(item) if runner.is_distributed else item for name, item in own.items()}}

    def scheduled(self) -> list[str]:
        """Return the paths of the rates that SAC computes from the config before each update."""
        is_constant = getattr(self._runner.alg, "learning_rate_schedule", "constant") == "constant"
        return [] if is_constant else ["*_optimizer.param_groups.*.lr", "algorithm.learning_rate"]

    def _replay(self) -> Any:
        alg, storage = self._runner.alg, self._runner.alg.storage
        require(storage, *_ROWS, *_CURSOR, framework=FRAMEWORK)
        item = self.replay = _LazyBuffer(storage)
        if not self._ring or not type(storage).__module__.startswith("rsl_rl."):
            return item
        written = Written(lambda: (storage.step, storage.num_slots, alg.num_env_steps))
        return Ring(item, _ROWS, written=lambda: 0 if storage.observations is None else written())

    def after_resume(self) -> None:
        runner, alg = self._runner, self._runner.alg
        if hasattr(alg, "_configure_optimizer_capture"):  # SAC's CUDA graphs point at the replaced optimizer state
            alg._configure_optimizer_capture()
        per_iteration = runner.cfg["num_steps_per_env"] * runner.env.num_envs * runner.gpu_world_size
        runner.logger.tot_timesteps = (runner.current_learning_iteration + 1) * per_iteration

    def start_new_episodes(self) -> None:
        """Clear what belongs to the episodes that were under way."""
        runner, alg = self._runner, self._runner.alg
        self.observations.value, now = None, vars(runner.env)
        for name, first in self._env_tensors.items():
            if first.shape[:1] == (runner.env.num_envs,) != getattr(now.get(name), "shape", first.shape)[:1]:
                now[name] = first  # the saved one has a row for each of another number of envs
        for module in _recurrent_modules(alg):
            module.hidden_state = None
        if hasattr(alg, "last_student_hidden_state"):
            alg.last_student_hidden_state = None
        statistics = vars(runner.logger)
        sums, count = statistics.get("cur_step_sums", {}), runner.env.num_envs
        with torch.inference_mode():
            if any(len(done) != count for done, _ in statistics.get("_pending_sums", ())):
                runner.logger._flush_pending_sums()
            sums.update({name: total.new_zeros(count) for name, total in sums.items()})  # there may be more envs now
            for running in (statistics.get("cur_episode_length"), getattr(alg, "_returns", None)):
                if running is not None:
                    running.zero_()
            if getattr(alg, "rnd", None) and alg.rnd.reward_normalization:
                discounted = alg.rnd.reward_normalizer.disc_avg
                discounted.avg = discounted.avg if discounted.avg is None or len(discounted.avg) == count else None
            if getattr(alg.storage, "num_steps", 0) and hasattr(alg.storage, "terminated"):
                alg.storage.dones[alg.storage.step - 1] = True  # not `terminated`: they were cut off


def _networks(alg: Any) -> dict[str, Any]:
    """Return each network once, by name. A compiled one is two attributes with the same tensors."""
    modules = ((name.lstrip("_"), value) for name, value in vars(alg).items() if isinstance(value, torch.nn.Module))
    by_tensors: dict[tuple[int, ...], tuple[str, Any]] = {}
    for name, module in (("policy", alg.get_policy()), *modules):
        by_tensors.setdefault(tuple(map(id, (*module.parameters(), *module.buffers()))), (name, module))
    return dict(by_tensors.values())


def _recurrent_modules(alg: Any) -> Iterator[Any]:
    for module in (module for network in _networks(alg).values() for module in network.modules()):
        if any(base.__name__ == "RNN" and base.__module__.startswith("rsl_rl.") for base in type(module).__mro__):
            require(module, "hidden_state", framework=FRAMEWORK)
            yield module


def _is_elsewhere(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.nn.Module | torch.optim.Optimizer)


def _env_item(env: Any) -> Any:
    """Return the env if it has a `state_dict`, else its attributes if they can be stored, else a gap."""
    if how_saved(env) in ("state_dict", "registered"):
        return env
    item = all_but(env, *_ENV_SETTINGS)
    if not (obstacles := gaps_in(item, "env")):
        return item
    # Not a part of it: counters of the old episodes would not fit a new simulator.
    log.warning(
        "%s cannot be saved, so a resumed run starts new episodes. Give it state_dict() and load_state_dict(), or "
        "name what matters, such as a curriculum, in state=. The obstacle is %s.",
        *(type(env).__name__, obstacles[0].partition(". ")[0]),
    )
    return inexact({})


def _from_format_1(value: Any) -> Any:
    """Rebuild a TensorDict that format 1 has stored as a dict, with its batch size under a key of its own."""
    if type(value) is not dict or "__tensordict__" not in value:
        return value
    about = value.pop("__tensordict__")
    entries = {key: _from_format_1(inner) for key, inner in value.items()}
    device = about["device"] and next((entry.device for entry in entries.values() if entry.device), "cpu")
    return TensorDict(entries, batch_size=about["batch_size"], device=device, names=about["names"])


class _Observations:
    """What the loop will act on next, or None before its first iteration."""

    value: Any = None

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, state: Any) -> None:
        self.value = _from_format_1(state)


class _LazyBuffer:
    """SAC's replay buffer. It allocates at its first write, so a restart has nothing to restore into."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        self._cleared = False
        self.misfit: str | None = None  # why the last restore has left it empty

    def state_dict(self) -> dict[str, Any]:
        # A Ring must find each of its names among the arrays as soon as there is any.
        allocated = self._storage.observations is not None
        for name in _ROWS if allocated and not self._cleared else ():
            clear_unwritten(getattr(self._storage, name), self._storage.num_steps)
        self._cleared = allocated
        return {name: getattr(self._storage, name) for name in (*_ROWS, *_CURSOR) if allocated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.misfit = None
        if state and (saved := state["actions"].shape[1]) != self._storage.num_envs:
            self.misfit = f"was saved for {saved} envs, so it starts empty"
            return
        for name, value in state.items():
            setattr(self._storage, name, _from_format_1(value))
