"""The state of LeRobot's loop, apart from its data."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from lerobot.datasets import LeRobotDatasetMetadata

from savegame import attrs, inexact, per_rank, register

# A policy's config refers to it. It describes the dataset, and is read from there at each start.
register(LeRobotDatasetMetadata, save=lambda metadata: None, load=lambda metadata, state: None)


def of(live: SimpleNamespace) -> dict[str, Any]:
    """Return the items to save. `live` has the variables of LeRobot's `train`."""
    accelerator = live.accelerator
    items = {
        "policy": per_rank(live.policy) if _differs_between_ranks(live.policy, accelerator) else live.policy,
        "optimizer": live.optimizer.optimizer,  # inside accelerate's wrapper
        "scheduler": getattr(live.lr_scheduler, "scheduler", live.lr_scheduler),
        "scaler": accelerator.scaler,
        "accumulation": Accumulation(live.policy, accelerator),
        "ema": live.ema and attrs(live.ema, "averages", "num_updates", "decay"),
        "preprocessor": live.preprocessor,
        "postprocessor": live.postprocessor,
        "augmentation": live.image_augmentation and attrs(live.image_augmentation, "_generator"),
    }
    return {name: item for name, item in items.items() if item is not None}


def _differs_between_ranks(policy: Any, accelerator: Any) -> bool:
    """Return whether each rank must save its own policy.

    Ranks agree on parameters, but not on buffers, nor on gradients until an accumulation ends.
    """
    if accelerator.num_processes == 1:
        return False
    buffers = dict(policy.named_buffers()).keys() & policy.state_dict().keys()
    return bool(buffers) or accelerator.gradient_accumulation_steps > 1


def awaits_reduction(accelerator: Any) -> bool:
    """Return whether several processes are in the middle of an accumulation."""
    return bool(accelerator.num_processes > 1 and accelerator.step % accelerator.gradient_accumulation_steps)


class Accumulation:
    """The place within a gradient accumulation. The gradients themselves are saved with the policy."""

    def __init__(self, policy: Any, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._parallel = policy if accelerator.num_processes > 1 else None  # a DistributedDataParallel

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"step": self._accelerator.step}
        if self._parallel is not None:
            # It skips the broadcast after a forward pass that had no reduction, such as an evaluation.
            state["broadcasts_buffers"] = self._parallel.require_forward_param_sync
            if self._parallel.find_unused_parameters and awaits_reduction(self._accelerator):
                state["parameters_used_so_far"] = inexact(None)  # torch has no way to put that record back
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._accelerator.step = state["step"]
        if self._parallel is not None:
            self._parallel.require_forward_param_sync = state.get("broadcasts_buffers", True)
