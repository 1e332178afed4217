"""PPO, SAC and POCA trainers that differ from ML-Agents' own only in how they save and resume."""

from __future__ import annotations

import io
from typing import Any, Dict  # noqa: UP035

import attr
from mlagents.trainers.exception import TrainerConfigError
from mlagents.trainers.poca.optimizer_torch import POCASettings
from mlagents.trainers.poca.trainer import POCATrainer
from mlagents.trainers.ppo.optimizer_torch import PPOSettings
from mlagents.trainers.ppo.trainer import PPOTrainer
from mlagents.trainers.sac.optimizer_torch import SACSettings
from mlagents.trainers.sac.trainer import SACTrainer
from mlagents.trainers.settings import ScheduleType

from savegame.integrations import require, write_atomically
from savegame.integrations.mlagents._behavior import Behavior
from savegame.integrations.mlagents._driver import current_driver
from savegame.integrations.mlagents._saver import SavegameModelSaver


def _options() -> Any:
    return attr.ib(factory=dict, type=Dict[str, Any])  # noqa: UP006 (the cattrs of ML-Agents knows no dict[...])


def _like_learning_rate() -> Any:
    """Make a schedule that follows the rate's by default. ML-Agents does so only for types named ppo and poca."""
    return attr.ib(attr.Factory(lambda self: self.learning_rate_schedule, takes_self=True), type=ScheduleType)


@attr.s
class SavegamePPOSettings(PPOSettings):
    beta_schedule = _like_learning_rate()
    epsilon_schedule = _like_learning_rate()
    savegame = _options()


@attr.s
class SavegamePOCASettings(POCASettings):
    beta_schedule = _like_learning_rate()
    epsilon_schedule = _like_learning_rate()
    savegame = _options()


@attr.s
class SavegameSACSettings(SACSettings):
    savegame = _options()


_Trainer: Any = object  # stands for the trainer class that comes next among the bases


class _Checkpointed(_Trainer):
    _behavior: Behavior | None = None

    @staticmethod
    def create_model_saver(trainer_settings: Any, model_path: str, load: bool) -> SavegameModelSaver:
        options = {
            name: value for name, value in trainer_settings.hyperparameters.savegame.items() if name != "signals"
        }
        try:
            return SavegameModelSaver(trainer_settings, model_path, load, **options)
        except TypeError as error:
            raise TrainerConfigError(f"hyperparameters.savegame: {error}") from None

    def add_policy(self, parsed_behavior_id: Any, policy: Any) -> None:
        require(super(), "_maybe_save_model", "_policy_mean_reward", "save_model", framework="mlagents")
        if not self.is_training:
            self.model_saver._only_reads = True
        elif self._behavior is None:
            driver = current_driver(self.trainer_settings.hyperparameters.savegame.get("signals"))
            self._behavior = Behavior(self, driver.controller)
            driver.behaviors.append(self._behavior)
        super().add_policy(parsed_behavior_id, policy)
        if self._behavior is not None:
            self._behavior.loaded()

    def _maybe_save_model(self, step_after_process: int) -> None:
        """Do nothing. Here a trajectory has been taken from its queue, and is not yet in the buffer."""

    def save_model(self) -> None:
        if self._behavior is not None and self._behavior.finish():
            self._after_last_save()

    def _after_last_save(self) -> None:
        pass


class SavegamePPOTrainer(_Checkpointed, PPOTrainer):
    @staticmethod
    def get_trainer_name() -> str:
        return "savegame_ppo"


class SavegamePOCATrainer(_Checkpointed, POCATrainer):
    @staticmethod
    def get_trainer_name() -> str:
        return "savegame_poca"


class SavegameSACTrainer(_Checkpointed, SACTrainer):
    @staticmethod
    def get_trainer_name() -> str:
        return "savegame_sac"

    def maybe_load_replay_buffer(self) -> None:
        if not self.model_saver.checkpoints():  # the run of a stock trainer is being taken over
            super().maybe_load_replay_buffer()

    def _after_last_save(self) -> None:
        if self.checkpoint_replay_buffer:  # for the stock trainer; every checkpoint has the buffer anyway
            file = io.BytesIO()
            self.update_buffer.save_to_file(file)
            write_atomically(
                self.model_saver._folder / "last_replay_buffer.hdf5", lambda to: to.write(file.getbuffer())
            )


def trainer_types() -> tuple[dict[str, type], dict[str, type]]:
    """Return the trainers and their settings by name, for ML-Agents' entry point `mlagents.trainer_type`."""
    settings: dict[Any, type] = {
        SavegamePPOTrainer: SavegamePPOSettings,
        SavegameSACTrainer: SavegameSACSettings,
        SavegamePOCATrainer: SavegamePOCASettings,
    }
    trainers = {trainer.get_trainer_name(): trainer for trainer in settings}
    return trainers, {name: settings[trainer] for name, trainer in trainers.items()}
