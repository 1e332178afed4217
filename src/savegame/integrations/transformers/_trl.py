"""What TRL's trainers need beyond the census, which saves the attributes that they add to the stock `Trainer`.

The *census* is all that a run can reach beyond the states of its items (`state/census/`).
"""

from __future__ import annotations

from typing import Any

from savegame.integrations.transformers._items import is_sharded, module_items

_VLLM = "vLLM samples with generators of its own, which are not saved"
_REGENERATED = "were made for another number of ranks or of steps_per_generation, and are generated anew"


def reference_items(trainer: Any) -> dict[str, Any]:
    """Return the reference model, if it moves or is sharded. As an item, it is written once for all ranks.

    Any other is left to the census, which stores it only if it changes.
    """
    model = getattr(trainer, "ref_model", None)
    if model is None or not (getattr(trainer.args, "sync_ref_model", False) or is_sharded(model)):
        return {}
    return module_items("ref_model", model)


def fit_to_this_start(trainer: Any, *, has_other_ranks: bool) -> dict[str, str]:
    """Undo what a resume has restored but does not hold for this start. Return the reason for each gap, by its path."""
    gaps = {}
    if getattr(trainer, "use_vllm", False):
        trainer._last_loaded_step = -1  # a new vLLM has the weights of the model's files
        gaps["vllm"] = _VLLM
    completions = getattr(trainer, "_buffered_inputs", None)
    # A new rank has none, and generating is a collective operation.
    if completions is not None and (has_other_ranks or len(completions) != trainer.args.steps_per_generation):
        trainer._buffered_inputs = None
        gaps["completions"] = _REGENERATED
    return gaps
