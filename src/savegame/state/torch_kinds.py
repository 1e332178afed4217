"""torch modules and optimizers."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from savegame.arrays import Leaf, import_torch, is_tensor
from savegame.format import nodes
from savegame.format.manifest import ArraySpec
from savegame.format.nodes import Node
from savegame.snapshot.sources import Group
from savegame.state.kinds import Captured, Kind, Place
from savegame.state.sharded import is_sharded, local_of

# A wrapper's class -> the child that it wraps. They are matched by name, to import none of them.
_WRAPPERS = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module", "DataParallel": "module"}


@functools.lru_cache(maxsize=1024)
def _wrapped_child(cls: type) -> str | None:
    return next((_WRAPPERS[base.__name__] for base in cls.__mro__ if base.__name__ in _WRAPPERS), None)


class Submodules:
    """A module's tree under the names that it would have without torch.compile and DDP."""

    def __init__(self, root: Any) -> None:
        self.by_name: dict[str, Any] = {}
        self._plain: dict[str, str] = {}  # a submodule's name -> its plain name, where they differ
        self._walk(root, "", "")

    def _walk(self, module: Any, name: str, plain: str) -> None:
        wrapped = _wrapped_child(module.__class__)
        self.by_name[plain] = module
        if name != plain:
            self._plain[name] = plain
        for key, child in module._modules.items():
            if child is not None:
                self._walk(child, nodes.join(name, key), plain if key == wrapped else nodes.join(plain, key))

    def plain(self, key: str) -> str:
        owner = key
        while owner and owner not in self._plain:
            owner = owner.rpartition(".")[0]
        return (self._plain[owner] + key[len(owner) :]).removeprefix(".") if owner else key

    def rename(self, state: Any, name: Callable[[str], str]) -> Any:
        if not self._plain:
            return state
        renamed: Any = collections.OrderedDict((name(key), value) for key, value in state.items())
        if hasattr(state, "_metadata"):
            renamed._metadata = collections.OrderedDict((name(key), value) for key, value in state._metadata.items())
        return renamed

    def to_live(self, state: Any, live: Any) -> Any:
        # Inner modules come later, so a plain name maps to the innermost.
        back = {self.plain(key): key for key in (*getattr(live, "_metadata", ()), *live)}
        return self.rename(state, lambda key: back.get(key, key))


def _writing_to(tensors: Iterable[Any]) -> Any:
    """Tensors made under inference mode can only be written under it."""
    if any(is_tensor(tensor) and not is_lazy(tensor) and tensor.is_inference() for tensor in tensors):
        return import_torch().inference_mode()
    return contextlib.nullcontext()


def is_lazy(value: Any) -> bool:
    return type(value).__name__ in ("UninitializedParameter", "UninitializedBuffer")


class ModuleKind(Kind):
    name = "module"
    place = Place.WEIGHTS

    def capture(self, obj: Any, path: str) -> Captured:
        tree = Submodules(obj)

        def classify() -> Callable[[Leaf], int]:
            """Trained parameters, frozen ones and buffers go into different files."""
            rates = {
                (p.device.type, local_of(p).data_ptr()): 0 if p.requires_grad else 1
                for p in obj.parameters()
                if not is_lazy(p)
            }
            return lambda leaf: rates.get((leaf.device.partition(":")[0], leaf.layout()[0]), 2)

        info = {"eval": [name for name, module in tree.by_name.items() if not module.training]}
        return Captured(tree.rename(obj.state_dict(), tree.plain), info, Group(path, True, self.name, classify))

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        tree, live = Submodules(obj), obj.state_dict()
        with _writing_to(live.values()):
            obj.load_state_dict(tree.to_live(state, live))
        if "eval" in info:
            evaluating = set(info["eval"])
            for name, module in tree.by_name.items():
                module.training = name not in evaluating
        return obj


def unsettled_buckets(modules: Iterable[tuple[str, Any]]) -> list[str]:
    """Why these modules' next gradients will round otherwise than they would have without a restart.

    DDP lays its buckets out anew after its first backward pass. That changes the order in which the ranks'
    gradients are added, which matters from three terms on.
    """
    return [
        f"{path}: a new DistributedDataParallel sums its first gradients in another order. Run two forward and "
        "backward passes before resume(), or give it find_unused_parameters=True"
        for path, root in modules
        if any(map(_will_rebuild_buckets, root.modules()))
    ]


def _will_rebuild_buckets(module: Any) -> bool:
    found = vars(module)
    if found.get("_has_rebuilt_buckets", True) or "process_group" not in found:
        return False
    return bool(module.process_group.size() > 2 and (module.static_graph or not module.find_unused_parameters))


class ParameterNames:
    """What the modules in `state` call each parameter. torch itself matches an optimizer's slots by position."""

    def __init__(self) -> None:
        self.modules: list[tuple[str, Any]] = []
        self._names: dict[int, list[str]] | None = None

    def of(self, parameter: Any) -> list[str]:
        if self._names is None:
            self._names = {}
            for path, root in self.modules:
                for prefix, module in Submodules(root).by_name.items():
                    owner = nodes.join(path, prefix) if prefix else path
                    for name, found in module._parameters.items():
                        self._names.setdefault(id(found), []).append(nodes.join(owner, name))
        return self._names.get(id(parameter), [])

    def covers(self, name: str) -> bool:
        return any(name.startswith(f"{path}.") for path, _ in self.modules)


class OptimizerKind(Kind):
    name = "optimizer"
    place = Place.SLOTS

    def __init__(self, names: ParameterNames, saved: Sequence[ArraySpec] = ()) -> None:
        self.names = names
        self._saved = saved

    def capture(self, obj: Any, path: str) -> Captured:
        return Captured(obj.state_dict(), {}, Group(path, True, self.name))

    def live_state(self, obj: Any, path: str) -> Any:
        """A sharded parameter's slots are made here, sharded like it: taking a step to make them changes training."""
        state = obj.state_dict()
        if not self._saved or not isinstance(state.get("state"), dict):
            return state
        numbers = (number for group in state["param_groups"] for number in group["params"])
        parameters = (parameter for group in obj.param_groups for parameter in group["params"])
        owners = {f"{path}.state.{n}": (n, p) for n, p in zip(numbers, parameters, strict=False) if is_sharded(p)}
        slots, torch = {number: dict(slot) for number, slot in state["state"].items()}, import_torch()
        for spec in self._saved:
            owner, _, key = spec.name.rpartition(".")
            number, parameter = owners.get(owner, (None, None))
            if parameter is not None and spec.shape == tuple(parameter.shape) and spec.kind != "numpy":
                if (spec.shape or spec.shards) and key not in slots.setdefault(number, {}):
                    slots[number][key] = torch.empty_like(parameter, dtype=getattr(torch, spec.dtype))
        return {**state, "state": slots}

    def describe(self, obj: Any) -> list[list[Any]]:
        """The name and shape of each parameter, by group. Only right once every module has been seen."""
        return [
            [[next(iter(self.names.of(p)), None), None if is_lazy(p) else list(p.shape)] for p in group["params"]]
            for group in obj.param_groups
        ]

    def differences(self, obj: Any, node: Node, path: str) -> list[tuple[str, str]]:
        saved_class, live_class = node["class"].rpartition(":")[2], type(obj).__qualname__
        if (
            saved_class != live_class
            and node["class"].startswith("torch.")
            and type(obj).__module__.startswith("torch.")
        ):
            return [(path, f"saved {saved_class}, live {live_class}")]
        saved = node["info"]["parameters"]
        sizes = [len(group) for group in saved], [len(group["params"]) for group in obj.param_groups]
        if sizes[0] != sizes[1]:
            return [(f"{path}.param_groups", f"saved with {sizes[0]} parameters, live {sizes[1]}")]
        problems = []
        live = (parameter for group in obj.param_groups for parameter in group["params"])
        for slot, ((name, shape), parameter) in enumerate(
            zip((p for group in saved for p in group), live, strict=True)
        ):
            names = self.names.of(parameter)
            if name and name not in names and self.names.covers(name):
                problems.append(
                    (f"{path}.state.{slot}", f"saved for {name}, live for {names[0] if names else 'another'}")
                )
            elif shape is not None and not is_lazy(parameter) and tuple(shape) != tuple(parameter.shape):
                owner = f" ({name})" if name else ""
                problems.append((f"{path}.state.{slot}", f"saved {tuple(shape)}, live {tuple(parameter.shape)}{owner}"))
        return problems

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        slots = {number: dict(slot) for number, slot in state.get("state", {}).items() if isinstance(slot, dict)}
        numbers = [number for group in state.get("param_groups", ()) for number in group["params"]]
        if any(map(is_tensor, state.get("state", {}))):  # torch would take it, and fail at the next save
            raise ValueError("a slot belongs to no parameter")
        obj.load_state_dict(state)
        # torch casts every slot to its parameter's dtype, and takes strings apart.
        parameters = (parameter for group in obj.param_groups for parameter in group["params"])
        for number, parameter in zip(numbers, parameters, strict=False):
            loaded = obj.state.get(parameter, {})
            for key, saved in slots.get(number, {}).items():
                if is_tensor(saved) and is_tensor(loaded.get(key)) and loaded[key].dtype != saved.dtype:
                    loaded[key] = saved.to(loaded[key].device)
                elif isinstance(saved, str) and key in loaded:
                    loaded[key] = saved
        return obj
