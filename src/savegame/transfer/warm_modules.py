"""The weights of a torch module, for a warm start."""

from __future__ import annotations

from typing import Any

import numpy as np

from savegame.arrays import import_torch, is_tensor
from savegame.state.kinds.modules import ModuleHandler, Submodules, is_lazy
from savegame.state.objects.sharded import is_sharded
from savegame.transfer import naming, resizing, sources


class TorchModule:
    """A torch module as a warm start sees it. `live` has its weights and extra state, under their unwrapped names."""

    def __init__(self, module: Any) -> None:
        self._module, self._layers = module, Submodules(module)
        self._state = self._layers.rename(module.state_dict(), self._layers.plain)
        self.live = {
            name: value for name, value in self._state.items() if is_tensor(value) or name.endswith(sources.EXTRA_STATE)
        }
        if not self.live:
            raise ValueError("module has no weights.")
        if any(is_tensor(value) and value.is_meta for value in self.live.values()):
            raise ValueError("module has weights on the meta device. Call its to_empty() first.")
        self._memories = set(map(self.memory, self.live)) - self.live.keys()

    def find(self, source: Any, item: str | None, rename: naming.Rename | None) -> sources.Weights:
        known = set(map(naming.bare, self.live))
        return sources.find_weights(source, item, lambda name: naming.bare(name) in known)

    def fits(self, name: str, saved: Any) -> bool:
        current = self.live[name]
        return name.endswith(sources.EXTRA_STATE) or is_lazy(current) or shape_of(saved) == shape_of(current)

    def fitted(self, name: str, saved: Any) -> Any:
        saved = _as_tensor(saved)
        # The source may be the module's own memory, which loading overwrites one weight after another.
        return saved.clone() if _memory(name, saved) in self._memories else saved

    def resized(self, name: str, saved: Any, zero_new_inputs: bool) -> Any:
        owner, _, own_name = name.rpartition(".")
        layer, current = self._layers.by_name.get(owner), _whole(self.live[name])
        return resizing.resized(_as_tensor(saved), current, own_name, layer, zero_new_inputs=zero_new_inputs)

    def memory(self, name: str) -> Any:
        return _memory(name, self.live[name])

    def load(self, new: dict[str, Any]) -> None:
        self._state.update((name, _placed_like(self.live[name], value)) for name, value in new.items())
        ModuleHandler().restore(self._module, self._state, {})


def shape_of(value: Any) -> str:
    """Return a weight's shape as the report shows it. Extra state has none."""
    if is_lazy(value):
        return "lazy"
    return str(tuple(value.shape)) if hasattr(value, "shape") else ""


def _as_tensor(value: Any) -> Any:
    if sources.is_numeric(value):
        dtype = value.dtype.newbyteorder("=") if value.dtype.type.__module__ == "numpy" else np.float32
        return import_torch().from_numpy(np.array(value, dtype, order="C"))
    return _whole(value).detach() if is_tensor(value) else value


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def _placed_like(live: Any, value: Any) -> Any:
    """Shard `value` as `live` is sharded."""
    if not is_sharded(live):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(live.dtype), live.device_mesh, live.placements)


def _memory(name: str, value: Any) -> Any:
    """Return a key that is equal for tied weights. Where the memory cannot be told, it is the name."""
    if not is_tensor(value) or is_lazy(value) or is_sharded(value) or value.is_sparse or not value.numel():
        return name
    return value.device, value.data_ptr(), value.shape, value.stride()
