"""What `per_rank` makes of a sharded module: its shards belong to all ranks, and its plain buffers to each."""

from __future__ import annotations

from typing import Any

from savegame.arrays import import_torch
from savegame.state.objects.lineage import lineage
from savegame.state.objects.sharded import is_sharded


def is_sharded_module(value: Any) -> bool:
    """Return True if its `state_dict` has DTensors. FSDP2 may leave whole parameters behind after a forward pass."""
    if "torch.Module" not in lineage(type(value)):
        return False
    has_fsdp = any("torch.FSDPModule" in lineage(type(one)) for one in value.modules())
    return has_fsdp or any(map(is_sharded, value.parameters()))


def with_own_buffers(module: Any) -> Any:
    """Return a module whose `state_dict` lacks the buffers, and that has them in an attribute.

    Each rank saves the attributes of a module for itself, and a new rank gets those of rank 0.
    """
    if not _buffers_of(module):
        return module

    class WithOwnBuffers(import_torch().nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.module, self.own_buffers = module, OwnBuffers(module)

        def state_dict(self) -> Any:
            state = module.state_dict()
            for name in _buffers_of(module):
                del state[name]
            return state

        def load_state_dict(self, state: Any) -> None:
            whole = module.state_dict()
            whole.update(state)
            module.load_state_dict(whole)

    return WithOwnBuffers()


class OwnBuffers:
    """The buffers of a module, which may put other tensors in their places as it trains."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def state_dict(self) -> dict[str, Any]:
        return _buffers_of(self._module)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, buffer in _buffers_of(self._module).items():
            buffer.copy_(state[name])


def _buffers_of(module: Any) -> dict[str, Any]:
    """Return those that are in its `state_dict`, and are not sharded."""
    saved, buffers = module.state_dict(), module.named_buffers(remove_duplicate=False)
    return {name: buffer.detach() for name, buffer in buffers if name in saved and not is_sharded(buffer)}
