"""skrl on torch: `attach(trainer, directory)`, then `trainer.train()` as before.

A save can fall within a rollout. If a script calls `train()` several times, the steps add up, and after a restart the
calls that had finished run no timestep.

These are its items, for `skip` and `load`:

- `policy`, `value`, `optimizer`, `observation_preprocessor`, ...: each model, optimizer and preprocessor, under skrl's
  name.
- `memory`: the rollout or the replay buffer.
- `agent`: the agent's other attributes, such as schedulers, exploration noise, recurrent states and statistics.
- `tracked`: the values that wait to be logged, except timings.
- `env`: the wrapped env, and the last observations and states.

With several ranks, each saves its own of each. The items of a second agent end in `_2`. A multi-agent algorithm has
`NAME_policy` and `memory_NAME` for each of its agents.

The agent's `cfg` is always the script's, so an edited `discount_factor` takes effect. So does an edited rate or setting
of a scheduler. `KLAdaptiveLR` then scales the new rate by the factor that it had reached.

If the env cannot be saved, recurrent states are cleared, and the memory does not mark the episodes that were cut off.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import tqdm
from skrl.trainers.torch import SequentialTrainer, Trainer, base, sequential

from savegame import per_rank
from savegame.integrations import Adapter, Calls, all_but, require, shadowed

__all__ = ["attach"]

_FRAMEWORK = "skrl"
_HIDDEN = ("_rnn_initial_states", "_rnn_final_states")
_LEFT_OUT = (
    # What the script says at every start.
    *("cfg", "device", "_device_type", "experiment_dir", "writer", "write_interval", "checkpoint_interval"),
    # Other names for what is saved as items.
    *("models", "checkpoint_modules", "memory", "memories"),
)


def attach(
    trainer: Any,
    directory: str | os.PathLike[str],
    *,
    score: Callable[[Any], float | None] | None = None,
    state: Mapping[str, Any] | None = None,
    **options: Any,
) -> Adapter:
    """Make `trainer.train()` resume from `directory`, run the timesteps that are left, and save there.

    `trainer` is a `SequentialTrainer`, or a `Runner` that has one. `score(trainer)` gives the score after a timestep,
    or None. `state` holds further items. `options` are those of `Checkpointer` and of its `resume`.
    """
    trainer = getattr(trainer, "trainer", trainer)
    if not isinstance(trainer, Trainer) or type(trainer).train not in (SequentialTrainer.train, Trainer.train):
        raise TypeError(
            f"attach() takes skrl's SequentialTrainer for torch, and then the directory, not a {type(trainer).__name__}"
            ". For a loop of your own, as around a StepTrainer, use savegame.resumable()."
        )
    if score is not None and not callable(score):
        raise TypeError(f"score must be a function of the trainer, not {score!r}")
    require(trainer, "cfg.timesteps", "agents", "env.state", framework=_FRAMEWORK)
    for module in (base, sequential):
        require(module, "tqdm.tqdm", framework=_FRAMEWORK)
    attachment = _Attachment(directory, state, **options)
    attachment.take(trainer, score)
    return attachment


class _Bars:
    """Stands for the module `tqdm`. The census would look into a namespace, and restore the hooks behind it."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self.tqdm = make


class _Attachment(Adapter):
    """Takes the place of a trainer's `train`, whose loop counts from 0 and keeps its observations in local variables.

    So its first reset gives it the restored observations, and its progress bar the timesteps that are left.
    """

    whole_items = ("env", "memory*")

    def take(self, trainer: Any, score: Callable[[Any], float | None] | None) -> None:
        self._trainer, self._score = trainer, score
        self._start = 0  # the timesteps of earlier calls of `train`
        self._reached = 0
        self._calls = Calls()
        self._now = SimpleNamespace(wrapper=trainer.env, observations=None, states=None)
        trainer.train = self._train

    def _train(self) -> None:
        trainer, self._owes_states = self._trainer, False
        self._now.wrapper = trainer.env
        with self.closed_on_error(), ExitStack() as hooks, ExitStack() as until_the_bar:
            self._hook_env(trainer.env, hooks)
            bars: Any = _Bars(partial(self._bar, until_the_bar))
            for module in (base, sequential):
                until_the_bar.enter_context(shadowed(module, "tqdm", bars))
            type(trainer).train(trainer)
        self._start += trainer.cfg.timesteps
        self._calls.end(caught_up=self._reached <= self._start)
        self.close()

    def _hook_env(self, env: Any, hooks: ExitStack) -> None:
        now, real = self._now, SimpleNamespace(reset=env.reset, step=env.step, state=env.state)

        def reset() -> Any:
            now.observations, infos = real.reset()
            if not self.is_open:
                now.states = real.state()
                self._resume()
                self._owes_states = True
            return now.observations, infos

        def step(actions: Any) -> Any:
            result = real.step(actions)
            now.observations = result[0]
            return result

        def state() -> Any:
            if not self._owes_states:
                now.states = real.state()
            self._owes_states = False
            return now.states

        for hook in (reset, step, state):
            hooks.enter_context(shadowed(env, hook.__name__, hook))

    def _resume(self) -> None:
        agents = self._trainer.agents
        agents = agents if isinstance(agents, list | tuple) else [agents]
        items = {**_items(agents), "env": all_but(self._now)}
        if torch.distributed.is_initialized():
            items = {name: per_rank(item) for name, item in items.items()}
        caught_up = self._calls.caught_up
        hidden = [{name: copy.deepcopy(vars(agent)[name]) for name in vars(agent).keys() & _HIDDEN} for agent in agents]
        self._reached = self.open(items, calls=self._calls, at_step=self._start if caught_up else None)
        if caught_up or self.resumed is None:
            return
        if not self.restored("env"):
            self._start_episodes(agents, hidden)
        for agent in agents:  # an update must wait until a memory that was skipped is full again
            memories = agent.memories.values() if hasattr(agent, "memories") else [agent.memory]
            if hasattr(agent, "_rollout") and any(memory is not None and not len(memory) for memory in memories):
                agent._rollout = 0

    def _start_episodes(self, agents: Any, hidden: list[dict[str, Any]]) -> None:
        """Reset the env, and clear what belongs to the episodes under way. `hidden` has the first recurrent states."""
        env = self._trainer.env
        if "_reset_once" in vars(env):  # or it hands out its last observations again
            env._reset_once = True
        env.reset()
        env.state()
        for agent, first in zip(agents, hidden, strict=True):
            agent._cumulative_rewards = agent._cumulative_timesteps = None
            vars(agent).update(first)
            for states in first.get("_rnn_initial_states", {}).values():
                states[:] = map(torch.zeros_like, states)

    def _bar(self, hook: ExitStack, timesteps: range, **options: Any) -> Any:
        hook.close()  # other trainers may run meanwhile, as for an evaluation
        done = min(self._reached - self._start, len(timesteps))
        return tqdm.tqdm(self._counted(timesteps[done:]), initial=done, total=len(timesteps), **options)

    def _counted(self, timesteps: range) -> Iterator[int]:
        for timestep in timesteps:
            yield timestep
            self._reached = self._start + timestep + 1
            score = None if self._score is None else self._score(self._trainer)
            if timestep == timesteps[-1]:
                self.save(self._reached, score=score, final=True)
            else:
                self.step(self._reached, score=score)


def _items(agents: Any) -> dict[str, Any]:
    """Return the agents' items, under skrl's names. Those of a second agent end in `_2`, and so on."""
    items: dict[str, Any] = {}
    for number, agent in enumerate(agents, 1):
        require(agent, "checkpoint_modules", "models", "tracking_data", "_cumulative_rewards", framework=_FRAMEWORK)
        suffix = f"_{number}" if number > 1 else ""
        memory = agent.memories if hasattr(agent, "memories") else agent.memory
        for name, value in (*_flat(agent.checkpoint_modules), *_flat(agent.models), *_flat({"memory": memory})):
            if value is not None and not any(value is known for known in items.values()):
                items[name + suffix] = value
        others = [name for name, value in vars(agent).items() if any(value is known for known in items.values())]
        items["agent" + suffix] = all_but(agent, *_LEFT_OUT, *others, "tracking_data")
        items["tracked" + suffix] = _Tracked(agent.tracking_data)
    return items


class _Tracked:
    """What waits to be logged, from which skrl also picks its best agent. Timings differ from run to run."""

    def __init__(self, values: dict[str, list[Any]]) -> None:
        self._values = values

    def state_dict(self) -> dict[str, list[Any]]:
        return {tag: values for tag, values in self._values.items() if not tag.endswith("time (ms)")}

    def load_state_dict(self, state: dict[str, list[Any]]) -> None:
        self._values.clear()
        self._values.update(state)


def _flat(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Flatten the dict that a multi-agent algorithm has for each agent: {"cat": {"policy": p}} gives "cat_policy"."""
    for name, value in named.items():
        if isinstance(value, dict):
            yield from ((f"{name}_{inner}", part) for inner, part in _flat(value))
        else:
            yield name, value
