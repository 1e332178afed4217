"""Policy-only `.pt` files for offline analysis."""

from __future__ import annotations

import atexit
import copy
import io
import itertools
import operator
import os
import re
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torchrl.trainers.trainers import TrainerHookBase

from savegame import SaveFailedError
from savegame.integrations import write_atomically


class PolicyCheckpointHook(TrainerHookBase):
    """Writes the policy as `{prefix}_step_{calls:08d}.pt`, atomically and in the background.

    Each file has `policy_state_dict`, `step` and `meta`.

    Args:
        directory: The folder for the files.
        interval: The calls between two files. 0 or less turns the hook off.
        policy: The module to save.
        policy_path: In place of `policy`, its dotted path on the trainer.
        prefix: The start of the files' names.
        destination: The trainer's stage at which the hook is called.
        meta: A dict to put into every file.
    """

    def __init__(
        self,
        *,
        directory: str | os.PathLike[str],
        interval: int,
        policy: Any = None,
        policy_path: str | None = None,
        prefix: str = "policy",
        destination: str = "post_steps",
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        self.directory = Path(directory)
        self._checking = "SAVEGAME_CHECK" in os.environ  # `savegame check` must leave the user's files alone
        self.interval = int(interval)
        self.policy = policy
        self.policy_path = policy_path
        self.prefix = prefix
        self.destination = destination
        omegaconf = sys.modules.get("omegaconf")
        if omegaconf is not None and isinstance(meta, omegaconf.DictConfig):  # so that the files load without it
            meta = omegaconf.OmegaConf.to_container(meta, resolve=True)
        self.meta = dict(meta or {})
        self.num_calls = 0
        self._numbered = False  # whether num_calls takes account of earlier runs
        self._last_path: Path | None = None
        self._writer: threading.Thread | None = None
        self._failure: SaveFailedError | None = None
        if self.interval > 0 and policy is None and policy_path is None:
            raise ValueError("PolicyCheckpointHook has nothing to save. Pass policy= or policy_path=.")
        if self.interval > 0 and policy is not None:
            _check_policy(policy, "policy")

    def register(self, trainer: Any, name: str = "policy_checkpoint_hook") -> None:
        if self.interval > 0 and self.policy is None:
            try:
                policy = operator.attrgetter(str(self.policy_path))(trainer)
            except AttributeError as error:
                raise ValueError(f"policy_path={self.policy_path!r} leads nowhere on the trainer: {error}") from None
            _check_policy(policy, f"policy_path={self.policy_path!r}")
            self.policy = policy
        trainer.register_module(name, self)
        if self.interval > 0:
            trainer.register_op(self.destination, self)
            trainer.register_op("shutdown", self._wait)

    def __call__(self, *arguments: Any, **_: Any) -> Any:
        if self.interval > 0:
            if self.policy is None:
                raise ValueError(
                    f"policy_path={self.policy_path!r} is looked up in register(trainer). Call that first."
                )
            self._raise_failure()
            if not self._numbered and not self._checking:
                self.num_calls, self._numbered = max(self.num_calls, self._highest_on_disk()), True
            self.num_calls += 1
            if self.num_calls % self.interval == 0 and not self._checking:
                self._snapshot()
        # The trainer takes the result of a pre_epoch op as the batch, and that of a log op as values to log.
        return arguments[0] if arguments and self.destination == "pre_epoch" else None

    def _highest_on_disk(self) -> int:
        first = self.directory / f"{self.prefix}_step_"
        names = os.listdir(first.parent) if first.parent.is_dir() else ()
        found = (re.fullmatch(rf"{re.escape(first.name)}(\d+)\.pt", name) for name in names)
        return max((int(match[1]) for match in found if match), default=0)

    def _snapshot(self) -> None:
        self._wait()  # one copy in memory at most
        weights = copy.copy(self.policy.state_dict())  # the same class, with its _metadata
        for key, value in weights.items():
            weights[key] = value.detach().to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
        contents = {"policy_state_dict": weights, "step": self.num_calls, "meta": copy.deepcopy(self.meta)}
        path = self.directory / f"{self.prefix}_step_{self.num_calls:08d}.pt"
        target = path.expanduser().absolute()
        temporary = target.with_name(f".{Path(self.prefix).name}.writing")  # one name, so that kills leave no pile

        def write() -> None:
            try:
                _write_keeping_earlier(contents, target, temporary)
                self._last_path = path
            except Exception as error:
                self._failure = SaveFailedError(f"Writing {target} failed: {error}")
                self._failure.__cause__ = error

        self._writer = threading.Thread(target=write, name="savegame-policy-files")
        self._writer.start()
        atexit.register(self._wait)  # so that a failure is heard of

    def _wait(self) -> None:
        if self._writer is not None:
            self._writer.join()
            self._writer = None
            atexit.unregister(self._wait)
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    @property
    def last_checkpoint_path(self) -> Path | None:
        """Return the newest file, once it is written."""
        self._wait()
        return self._last_path

    def state_dict(self) -> dict[str, Any]:
        """Return the progress, once the file in flight is written. A resumed run would not write it again."""
        path = self.last_checkpoint_path
        return {"num_calls": self.num_calls, "last_checkpoint_path": None if path is None else str(path)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the progress from `state_dict`. The directory, the interval and the rest stay as configured."""
        self._wait()
        self.num_calls = int(state_dict.get("num_calls", self.num_calls))
        self._numbered = "num_calls" in state_dict
        path = state_dict.get("last_checkpoint_path")
        self._last_path = None if path is None else Path(path)


def _check_policy(policy: Any, source: str) -> None:
    if not callable(getattr(policy, "state_dict", None)):
        raise TypeError(f"{source} gives a {type(policy).__name__}, which has no state_dict(). It must be a module.")


def _write_keeping_earlier(contents: dict[str, Any], path: Path, temporary: Path) -> None:
    """Write a file. If a run has written another there before its restart, move that to `.pt.1`, `.pt.2` and so on."""
    if not path.exists():
        write_atomically(path, lambda file: torch.save(contents, file), temporary)
        return
    earlier, new = path.read_bytes(), io.BytesIO()
    torch.save(contents, new)
    if new.getbuffer() != earlier:
        names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
        write_atomically(next(name for name in names if not name.exists()), lambda file: file.write(earlier), temporary)
        write_atomically(path, lambda file: file.write(new.getbuffer()), temporary)
