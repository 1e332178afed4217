"""The zeros that a restore puts in the place of a gradient which was left out, and the watch on them.

A *stand-in* is there because, after `zero_grad(set_to_none=False)`, a step moves only what has a gradient. Until the
loop discards or overwrites it, it is of a subclass of `Tensor` that hears of each call. Then it is a plain tensor
again, so later steps pay nothing. A backward pass adds to it unheard, but the step that follows is heard.
"""

from __future__ import annotations

import functools
import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from savegame.arrays import weak_ref
from savegame.format.manifest import Gap
from savegame.state.objects import gradients

log = logging.getLogger("savegame")

_USED = (
    "was left out of the checkpoint, because the loop had always discarded it after a step, and now the loop has used "
    "it. Checkpoints keep the gradients from now on. If that use was not meant, call zero_grad() before it"
)
_STAND_IN = "_savegame_stand_in"  # on a watched tensor
_OVERWRITES = frozenset(("zero_", "fill_", "copy_", "_foreach_zero_", "_foreach_copy_"))  # their first argument
_READS_NOTHING = frozenset(
    (
        *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "storage_offset", "get_device"),
        *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "_is_view", "data_ptr", "__len__"),
        *("zeros_like", "ones_like", "empty_like", "new_zeros", "__hash__", "_has_compatible_shallow_copy_type"),
    )
)
# These read nothing as long as they give the same memory.
_MAY_ALIAS = frozenset(
    ("__get__", "__set__", "detach", "detach_", "requires_grad_", "to", "cpu", "cuda", "float", "view")
)
_WRAPPERS = ("torch._dynamo.eval_frame", "torch.overrides", "torch._tensor")  # between a caller and the watch
_ONLOOKERS = ("torch._dynamo", "torch._subclasses", "torch._functorch", "torch._inductor", "torch.fx", "savegame.")


@dataclass(eq=False)
class _StandIn:
    owner: StandIns
    path: str
    parameter: Any
    tensors: list[Callable[[], Any]] = field(default_factory=list)  # the gradient, and its aliases

    def watch(self, tensor: Any) -> None:
        tensor.__dict__[_STAND_IN] = self
        tensor.__class__ = _watched_class()
        self.tensors.append(weak_ref(tensor))

    def release(self) -> None:
        for reference in self.tensors:
            if (tensor := reference()) is not None and tensor.__dict__.pop(_STAND_IN, None):
                tensor.__class__ = sys.modules["torch"].Tensor
        self.tensors = []


class StandIns:
    """Those of one restore. The first use of one is a gap, which is logged and given to `on_use`."""

    def __init__(self) -> None:
        self.on_use: Callable[[Gap], object] = lambda gap: None
        self._all: weakref.WeakSet[_StandIn] = weakref.WeakSet()  # each lives as long as its tensor

    def put(self, parameter: Any, path: str) -> None:
        """Give a parameter a stand-in: the tensor that is there, if any, since DDP's buckets may hold that one."""
        torch = sys.modules["torch"]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradient = parameter.grad
        if type(gradient) is torch.Tensor and not gradient.is_sparse:
            gradient.detach().zero_()
            gradients.set_stepped(gradient, has_been=True)
            self._all.add(stand_in := _StandIn(self, path, parameter))
            stand_in.watch(gradient)

    def note_use(self, path: str) -> None:
        for stand_in in list(self._all):
            gradients.keep(stand_in.parameter)
            stand_in.release()
        self._all.clear()
        log.warning("The resume was inexact: %s.", gap := Gap(path, _USED))
        self.on_use(gap)


def is_stand_in(gradient: Any) -> bool:
    return _STAND_IN in gradient.__dict__


def release(gradient: Any) -> None:
    """Stop watching a gradient, which may be None or a plain tensor."""
    if gradient is not None and is_stand_in(gradient):
        gradient.__dict__[_STAND_IN].release()


def _stand_ins_in(value: Any) -> Iterator[_StandIn]:
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _stand_ins_in(inner)
    elif type(value) is _watched_class() and is_stand_in(value):
        yield value.__dict__[_STAND_IN]


def _overwrites(name: str, arguments: tuple[Any, ...]) -> bool:
    """Return True if nothing is left of what the first argument held."""
    if name in ("mul_", "__imul__"):
        return type(arguments[-1]) in (int, float) and arguments[-1] == 0
    return name in _OVERWRITES or (name == "__set__" and hasattr(arguments[-1], "shape"))  # of `data`


def _call(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Call a function of torch that was given a stand-in, and note what it does with it."""
    name, first = getattr(function, "__name__", ""), list(_stand_ins_in(arguments[:1]))
    others = list(_stand_ins_in([arguments[1:], list(options.values())]))
    is_moved_to_itself = name == "__set__" and others == first  # by a module's `to`
    if is_moved_to_itself or name in _READS_NOTHING or _is_onlooker():
        return function(*arguments, **options)
    _note_use(others)
    if _overwrites(name, arguments):
        for stand_in in first:
            stand_in.release()
    elif name not in _MAY_ALIAS:
        _note_use(first)  # before the call, so that a copy or a pickle is one of a plain tensor
    result = function(*arguments, **options)
    if first and first[0].tensors and result is not arguments[0] and isinstance(result, sys.modules["torch"].Tensor):
        if result.data_ptr() == arguments[0].data_ptr():
            first[0].watch(result)
        else:
            _note_use(first)
    return result


def _note_use(used: list[_StandIn]) -> None:
    for stand_in in used:
        if stand_in.tensors:  # the first use releases all
            stand_in.owner.note_use(stand_in.path)


def _is_onlooker() -> bool:
    """Return True if the call comes from a compiler or from savegame, which only describe the tensor."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_back and (frame := frame.f_back).f_globals.get("__name__") in _WRAPPERS:
        pass
    return str(frame.f_globals.get("__name__")).startswith(_ONLOOKERS)


@functools.cache
def _watched_class() -> Any:
    import torch

    class Gradient(torch.Tensor):
        @classmethod
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                return _call(function, arguments, options or {})

    return Gradient
