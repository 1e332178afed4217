"""Stops a run whose checkpoints would lack weights that it trains. No gap is worth days of training.

The *census* is all that a run can reach beyond the states of its items (`state/census/`).
"""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from savegame.arrays import bulk, is_tensor
from savegame.errors import unsupported
from savegame.state.capturing.capture import Capture
from savegame.state.kinds import optimizers, outputs
from savegame.state.objects.lineage import package
from savegame.state.start.baseline import Baseline

_HIDDEN = (
    "holds %s, and cannot be saved, so a resume would go on untrained. Make it before the loop, or keep the weights "
    "and their optimizer in a variable or an attribute too."
)


def check(baseline: Baseline, capture: Capture) -> None:
    """Raise if only a gap, or code that a restart will not have, leads to something that is being trained."""
    if "torch" not in sys.modules:
        return
    walked, census, lost = capture.walked, baseline.census, {gap.path for gap in capture.lost_code}

    def is_restored(value: Any) -> bool:
        return (
            id(value) in walked.notes.seen or baseline.origins.has(value) or bool(census and census.is_claimed(value))
        )

    for node in capture.graph.nodes_of("keep"):
        if "gap" in node.info or (lost and node.path in lost):
            for what in _trained_below(walked.value(node.number), is_restored):
                raise unsupported(node.path, _HIDDEN % what)


def _trained_below(top: Any, is_restored: Callable[[Any], bool]) -> Iterator[str]:
    level, met = [top], set[int]()
    while level:
        below: list[Any] = []
        for cls, _, alike in bulk.by_class(level):
            if not gc.is_tracked(alike[0]) and cls not in (dict, tuple):
                continue
            if issubclass(cls, type | types.ModuleType | types.FrameType) or package(cls) == "savegame":
                continue
            for value in (one for one in alike if id(one) not in met and (one is top or not is_restored(one))):
                met.add(id(value))
                if optimizers.is_optimizer(value) and value.state:
                    yield f"an optimizer ({cls.__name__}) that has taken steps"
                elif is_tensor(value):
                    yield from ["weights that have gradients"] if value.is_leaf and value.grad is not None else []
                elif not (cls is dict and "__builtins__" in value) and not outputs.is_output_class(cls):
                    below += gc.get_referents(value)
        level = below
