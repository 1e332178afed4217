"""torch modules, by their `state_dict`. extras.py has what that leaves out.

*Extras* are what training has done to an object beyond its own state (`state/capturing/extras.py`). A *blueprint* has
the attributes from which an object that training made is built anew (`base.py`).
"""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from savegame.arrays import Leaf, import_torch, is_tensor, torch_devices
from savegame.format.manifest import Gap
from savegame.format.paths import join
from savegame.snapshot.sources import Group
from savegame.state.kinds.base import Captured, Handler, Kind, Place, Scope
from savegame.state.objects.lineage import lineage, per_class
from savegame.state.objects.sharded import is_sharded, local_of

# A wrapper's class -> the child that it wraps. They are matched by name, to import none of them.
_WRAPPERS = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module", "DataParallel": "module"}
_LOADERS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
_SAVERS = ("state_dict", "_save_to_state_dict")
_CUDNN = (
    "has dropout between its layers, whose state cuDNN keeps out of reach. Stack single layers with nn.Dropout between "
    "them"
)


@per_class
def wrapped_child(cls: type) -> str | None:
    return next((_WRAPPERS[base.__name__] for base in cls.__mro__ if base.__name__ in _WRAPPERS), None)


class Submodules:
    """A module's tree under the names that it would have without torch.compile and DDP."""

    def __init__(self, root: Any, children: Callable[[Any], Any] = lambda module: module._modules) -> None:
        self._children = children
        self.by_name: dict[str, Any] = {}
        self.wrappers: dict[str, Any] = {}  # those that `by_name` looks through
        self._plain: dict[str, str] = {}  # a submodule's name -> its plain name, where they differ
        self._walk(root, "", "")

    def _walk(self, module: Any, name: str, plain: str) -> None:
        wrapped = wrapped_child(module.__class__)
        self.by_name[plain] = module
        if wrapped:
            self.wrappers[join(name, "$wrapper")] = module
        if name != plain:
            self._plain[name] = plain
        for key, child in self._children(module).items():
            if child is not None:
                self._walk(child, join(name, key), plain if key == wrapped else join(plain, key))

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
    """Return a context in which these tensors can be written.

    Tensors made under inference mode can only be written under it.
    """
    if any(is_tensor(tensor) and not is_lazy(tensor) and tensor.is_inference() for tensor in tensors):
        return import_torch().inference_mode()
    return contextlib.nullcontext()


def is_lazy(value: Any) -> bool:
    return type(value).__name__ in ("UninitializedParameter", "UninitializedBuffer")


def kind_of(cls: type) -> Kind | None:
    return MODULE if is_module_class(cls) else None


def is_module_class(cls: type) -> bool:
    return "torch.Module" in lineage(cls)


def without_parametrizations(cls: type) -> type:
    """Return the class that a module had before torch gave it one of its own, for parametrized tensors."""
    return cls.__base__ if cls.__module__ == "torch.nn.utils.parametrize" and "__getstate__" in vars(cls) else cls  # type: ignore[return-value]


def follow_parametrizations(module: Any) -> None:
    """Give a module the class that its `parametrizations` call for, once a restore has changed its members."""
    parametrize, plain = import_torch().nn.utils.parametrize, without_parametrizations(type(module))
    if plain is not type(module):
        module.__class__ = plain
    if parametrize.is_parametrized(module):
        parametrize._inject_new_class(module)
        for name in module.parametrizations:
            parametrize._inject_property(module, name)


def weights_of(module: Any) -> Any:
    """Return a module's `state_dict` under plain names."""
    tree = Submodules(module)
    return tree.rename(_state_of(module), tree.plain)


@per_class
def _can_be_nested(cls: Any) -> bool:
    """Return False if its `state_dict` lacks the arguments that the module above passes to it."""
    try:
        inspect.signature(cls.state_dict).bind(None, destination=None, prefix="", keep_vars=False)
    except TypeError:
        return False
    return True


def _has_no_state_dict(module: Any) -> bool:
    return not all(_can_be_nested(type(one)) for one in module.modules() if one is not module)


def _state_of(module: Any) -> Any:
    """Return its `state_dict`, or where that cannot be had, its parameters and persistent buffers."""
    if not _has_no_state_dict(module):
        return module.state_dict()
    return collections.OrderedDict((key, tensor.detach()) for key, tensor in _tensors_in(module))


def _tensors_in(module: Any) -> Iterator[tuple[str, Any]]:
    for prefix, one in module.named_modules(remove_duplicate=False):
        for name, tensor in (*one._parameters.items(), *one._buffers.items()):
            if tensor is not None and name not in one._non_persistent_buffers_set:
                yield join(prefix, name), tensor


def has_own_saver(module: Any) -> bool:
    """Return True if its `state_dict` may leave tensors out, or give others in their place."""
    return any(one._state_dict_hooks or _overrides(type(one), _SAVERS) for one in module.modules())


def _overrides(cls: type, methods: tuple[str, ...]) -> bool:
    return not all(getattr(cls, name).__module__.startswith("torch.nn.") for name in methods)


class Rebinding:
    """Gives a module new buffers in the place of some that must not be written."""

    def __init__(self, module: Any, must_stay: Callable[[Any], bool]) -> None:
        self._places = {
            join(prefix, name): (one, name)
            for prefix, one in Submodules(module).by_name.items()
            for name, buffer in one._buffers.items()
            if must_stay(buffer) and name not in one._non_persistent_buffers_set
        }
        self.new = {key: one._buffers[name].clone() for key, (one, name) in self._places.items()}

    def apply(self) -> None:
        for key, (one, name) in self._places.items():
            one._buffers[name] = self.new[key]


def has_own_loader(module: Any) -> bool:
    """Return True if loading may take other keys and shapes than the module's `state_dict` has now."""
    return any(one._load_state_dict_pre_hooks or _overrides(type(one), _LOADERS) for one in module.modules())


class ModuleHandler(Handler):
    name = "module"
    place = Place.WEIGHTS
    strict = True

    def members(self, obj: Any) -> Iterator[tuple[str, Any]]:
        tree = Submodules(obj)
        yield from ((name, wrapper) for name, wrapper in tree.wrappers.items() if wrapper is not obj)
        for prefix, module in tree.by_name.items():
            if prefix:
                yield prefix, module
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    yield join(prefix, name), tensor

    def capture(self, obj: Any, scope: Scope) -> Captured:
        tree = Submodules(obj)

        def classify() -> Callable[[Leaf], int]:
            """Return what tells trained parameters, frozen ones and buffers apart, for different files."""
            rates = {
                (p.device.type, local_of(p).data_ptr()): 0 if p.requires_grad else 1
                for p in obj.parameters()
                if not is_lazy(p)
            }
            return lambda leaf: rates.get((leaf.device.partition(":")[0], leaf.layout()[0]), 2)

        info = {"eval": [name for name, module in tree.by_name.items() if not module.training]}
        gaps = [Gap(name, _CUDNN) for name, module in tree.by_name.items() if _drops_in_cudnn(module)]
        return Captured(tree.rename(_state_of(obj), tree.plain), info, Group("", True, self.name, classify), gaps)

    def blueprint(self, obj: Any) -> dict[str, Any] | None:
        """Return the attributes to build the module from, or None if it cannot be built.

        What torch.compile, DDP, FSDP and TorchScript make cannot be built from attributes.
        """
        is_wired = any(wrapped_child(type(module)) or "_concrete_type" in vars(module) for module in obj.modules())
        return None if is_wired or any(map(is_sharded, obj.parameters())) else super().blueprint(obj)

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        tree, live = Submodules(obj), _state_of(obj)
        with _writing_to(live.values()):
            if _has_no_state_dict(obj):
                for key, tensor in tree.to_live(state, live).items():
                    live[key].copy_(tensor)
            else:
                obj.load_state_dict(tree.to_live(state, live))
        if "eval" in info:
            evaluating = set(info["eval"])
            for name, module in tree.by_name.items():
                module.training = name not in evaluating
        return obj


MODULE = ModuleHandler()


def _drops_in_cudnn(module: Any) -> bool:
    own = vars(module)
    if "_flat_weights" not in own or not own.get("dropout") or own.get("num_layers", 1) < 2:
        return False
    on_cuda = any(is_tensor(one) and torch_devices.name_of(one).startswith("cuda") for one in own["_flat_weights"])
    return on_cuda and bool(import_torch().backends.cudnn.enabled)


def unsettled_buckets(modules: Iterable[tuple[str, Any]]) -> list[Gap]:
    """Return a gap for each module whose next gradients will round otherwise than they would have without a restart.

    DDP lays its buckets out anew after its first backward pass. That changes the order in which the ranks' gradients
    are added, which matters from three terms on.
    """
    reason = (
        "is a new DistributedDataParallel, which sums its first gradients in another order. Run two forward and "
        "backward passes before resume(), or give it find_unused_parameters=True"
    )
    return [Gap(path, reason) for path, root in modules if any(map(_will_rebuild_buckets, root.modules()))]


def _will_rebuild_buckets(module: Any) -> bool:
    found = vars(module)
    if found.get("_has_rebuilt_buckets", True) or "process_group" not in found:
        return False
    return bool(module.process_group.size() > 2 and (module.static_graph or not module.find_unused_parameters))
