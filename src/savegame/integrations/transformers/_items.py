"""The items that both callbacks make of what a trainer hands them."""

from __future__ import annotations

from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from savegame import per_rank


def is_sharded(module: Any) -> bool:
    """Return True if FSDP2 or tensor parallelism has spread the module over the ranks."""
    return any(type(tensor).__name__ == "DTensor" for tensor in module.state_dict().values())


def module_items(name: str, module: Any) -> dict[str, Any]:
    """Return the items that save a module.

    Ranks agree on parameters but not on buffers, such as a normaliser's, so each rank saves its own of those.
    """
    if is_sharded(module):
        return {name: per_rank(module)}
    buffers = dict(module.named_buffers(remove_duplicate=False)).keys() & module.state_dict().keys()
    if not (buffers and torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {name: module}
    if torch.distributed.get_world_size() == 1:
        return {name: module}
    return {name: Part(module, buffers, False), f"{name}_buffers": per_rank(Part(module, buffers, True))}


class Part(torch.nn.Module):
    """A module's buffers, or all but those."""

    def __init__(self, whole: Any, buffers: set[str], is_buffers: bool) -> None:
        super().__init__()
        self.__dict__["whole"] = whole  # not as a child
        self._names, self._is_buffers = buffers, is_buffers
        if not is_buffers:  # an optimizer's slots are checked against these names
            self.__dict__.update(_modules=whole._modules, _parameters=whole._parameters)

    def state_dict(self) -> Any:
        state = self.whole.state_dict()
        for key in [key for key in state if (key in self._names) != self._is_buffers]:
            del state[key]
        return state

    def load_state_dict(self, state: Any) -> None:
        whole = self.whole.state_dict()
        whole.update(state)
        self.whole.load_state_dict(whole)


def optimization_items(optimizer: Any, lr_scheduler: Any, accelerator: Any) -> dict[str, Any]:
    while isinstance(optimizer, AcceleratedOptimizer):  # the real one is checked against its parameters
        optimizer = optimizer.optimizer
    found = {"optimizer": optimizer, "lr_scheduler": lr_scheduler, "scaler": getattr(accelerator, "scaler", None)}
    return {name: item for name, item in found.items() if item is not None}
