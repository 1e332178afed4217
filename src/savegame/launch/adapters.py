"""For each framework, the edit that its adapter asks of a script, made when the script starts to train."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from savegame.discovery.orders import VARIABLE, Command, Orders
from savegame.errors import SavegameError
from savegame.launch.importer import Patch

A = TypeVar("A")

_LIGHTNINGS_LAUNCHERS = (
    "lightning.fabric.strategies.launchers.subprocess_script",
    "lightning_fabric.strategies.launchers.subprocess_script",
)


class TrainingCall(NamedTuple):
    """A script's call of a method that trains."""

    method: Callable[..., Any]
    trainer: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> Any:
        return self.method(self.trainer, *self.arguments, **self.options)


class Stage(NamedTuple):
    directory: str
    orders: Orders
    is_first_call: bool

    def adapter(self, make: Callable[..., A], *first: Any, **more: Any) -> A:
        """Return `make(*first, directory, **more)`, with the command's options."""
        given = {name: value for name, value in self.orders.options.items() if value != []}
        try:
            adapter = make(*first, self.directory, **more, **given)
        except TypeError as error:
            raise SavegameError(f"`savegame run` cannot save this trainer: {error}") from error
        if self.orders.dry_run:
            vars(adapter)["open"] = _preview
        return adapter


def _preview(items: Mapping[str, Any], **options: Any) -> None:
    from savegame.discovery import preview

    print(preview.describe_items(items))
    raise SystemExit(0)


# No adapter gets `ring=True`, which is a promise about code that nobody has looked at.


def _sb3(call: TrainingCall, stage: Stage) -> Any:
    from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

    from savegame.integrations.sb3 import SavegameCallback

    bound = inspect.signature(call.method).bind(call.trainer, *call.arguments, **call.options)
    bound.apply_defaults()
    given = bound.arguments["callback"] or []
    if not isinstance(given, list):
        given = [given if isinstance(given, BaseCallback) else ConvertCallback(given)]
    bound.arguments["callback"] = [stage.adapter(SavegameCallback, ring=False), *given]
    return call.method(*bound.args, **bound.kwargs)


def _takes_a_callback(call: TrainingCall) -> bool:
    """Return False for a subclass's `learn` that takes none. It calls one that does."""
    return "callback" in inspect.signature(call.method).parameters


def _transformers(call: TrainingCall, stage: Stage) -> Any:
    from savegame.integrations.transformers import SavegameCallback

    call.trainer.add_callback(stage.adapter(SavegameCallback, call.trainer))
    return call.run()


def _lightning(call: TrainingCall, stage: Stage) -> Any:
    from savegame.integrations.lightning import SavegameCallback

    call.trainer.callbacks.append(saver := stage.adapter(SavegameCallback))
    try:
        return call.run()
    finally:
        call.trainer.callbacks = [callback for callback in call.trainer.callbacks if callback is not saver]


def _is_no_trial(call: TrainingCall) -> bool:
    """Return False while Lightning's tuner calls `fit`, since that puts the model back afterwards."""
    return not any(getattr(callback, "_early_exit", False) for callback in call.trainer.callbacks)


def _attach_to_rsl_rl(runner: Any, stage: Stage) -> None:
    from savegame.integrations.rsl_rl import attach

    stage.adapter(attach, runner, ring=False)


def _attach_to_rl_games(agent: Any, stage: Stage) -> None:
    from savegame.integrations.rl_games import attach

    stage.adapter(attach, agent)


def _attach_to_skrl(trainer: Any, stage: Stage) -> None:
    from savegame.integrations.skrl import attach

    stage.adapter(attach, trainer)


def _attach_to_torchrl(trainer: Any, stage: Stage) -> None:
    from savegame.integrations.torchrl import SavegameHook

    stage.adapter(SavegameHook, ring=False).register(trainer)


def _through_adapter(attach: Callable[[Any, Stage], None], name: str, call: TrainingCall, stage: Stage) -> Any:
    """Train with an adapter that takes the place of the trainer's method `name`. Later calls come from that adapter."""
    if not stage.is_first_call:
        return call.run()
    attach(call.trainer, stage)
    return getattr(call.trainer, name)(*call.arguments, **call.options)


class Way(NamedTuple):
    """How a framework gets its adapter."""

    train: Callable[[TrainingCall, Stage], Any]
    goes_on: bool = True  # a trainer's later calls continue its run, and are no further stages
    takes: Callable[[TrainingCall], bool] = lambda call: True


WAYS = {
    "sb3": Way(_sb3, takes=_takes_a_callback),
    "transformers": Way(_transformers, goes_on=False),
    "lightning": Way(_lightning, goes_on=False, takes=_is_no_trial),
    "rsl_rl": Way(functools.partial(_through_adapter, _attach_to_rsl_rl, "learn")),
    "rl_games": Way(functools.partial(_through_adapter, _attach_to_rl_games, "train")),
    "skrl": Way(functools.partial(_through_adapter, _attach_to_skrl, "train")),
    "torchrl": Way(functools.partial(_through_adapter, _attach_to_torchrl, "train")),
}


def patches_for_ranks(orders: Orders) -> dict[str, Patch]:
    """Return what makes Lightning start its other ranks under `savegame run` too. It runs the script again for each."""

    def launched(words: list[str]) -> list[str]:
        command = Command.parse(words)
        text = json.dumps(dataclasses.asdict(dataclasses.replace(orders, is_module=command.is_module)))
        return ["env", f"{VARIABLE}={text}", *command.words]

    def under_hydra(plain: Callable[[int], tuple[list[str], str]], rank: int) -> tuple[list[str], str]:
        words, folder = plain(rank)
        return launched(words), folder

    def patch(module: types.ModuleType) -> None:
        members = vars(module)
        plain = members["_basic_subprocess_cmd"]
        members["_basic_subprocess_cmd"] = lambda: launched(plain())
        members["_hydra_subprocess_cmd"] = functools.partial(under_hydra, members["_hydra_subprocess_cmd"])

    return dict.fromkeys(_LIGHTNINGS_LAUNCHERS, patch)
