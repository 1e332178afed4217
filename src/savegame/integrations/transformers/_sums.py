"""The sums from which a Trainer reports its loss and its operations, carried across restarts."""

from __future__ import annotations

from typing import Any

from savegame.integrations import all_but

_LOSSES = ("_tr_loss", "_total_loss_scalar")  # since the last log entry, and before it
_STEPS = ("_globalstep_last_logged", "_globalstep_first_summed")  # from which those count. The second is savegame's.


def item_of(trainer: Any) -> Any:
    """Return the sums as an item. Call `begin` once it has been restored."""
    vars(trainer).update(dict.fromkeys(_STEPS))  # a step that differs between starts would pass for an edit
    has_losses = hasattr(trainer, "_tr_loss")  # an older Trainer has it in a local variable
    names = ("current_flos", *_LOSSES, *_STEPS) if has_losses else ("current_flos",)
    return all_but(trainer, where=lambda name, _: name in names)


def begin(trainer: Any) -> None:
    """Count from the present step, unless the checkpoint had the losses."""
    step = trainer.state.global_step
    trainer._initial_global_step = step  # so the speed that the Trainer reports is that of this start
    vars(trainer).update({name: step for name in _STEPS if getattr(trainer, name) is None})


def mean_loss(trainer: Any) -> float:
    """Return the mean over the steps of all starts."""
    steps: int = trainer.state.global_step - trainer._globalstep_first_summed
    return float(trainer._total_loss_scalar + trainer._tr_loss.item()) / max(steps, 1)
