"""Tells the gradients that a checkpoint needs from those that the loop is about to discard.

A gradient is *spent* if an optimizer's step has used it, and nothing has changed it since. A parameter's gradients are
*kept* once two steps have met the same tensor. A spent one is left out after two steps that each met a new tensor.
"""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from typing import Any

from savegame.state.objects.sharded import is_sharded

_SPENT_AT = "_savegame_spent_at"  # on a gradient: its version when a step used it. Any backward pass raises that.
_DOOMED = "_savegame_doomed"  # on a gradient: the loop has been seen to discard those of its parameter
_SHARD_AT = "_savegame_shard_at"  # on a sharded gradient: its versions at its first step
_KEPT = "_savegame_keeps_gradient"  # on a parameter
_STEPS_TO_TELL = 2
_GRAPH_NODES = 256  # how many are looked at


class StepWatch:
    """While one is open, every optimizer's step marks its gradients. One that has no mark counts as pending."""

    _open: set[StepWatch] = set()  # noqa: RUF012
    _hook: Any = None  # they share it, since a second would take each gradient for one that two steps have met

    def open(self) -> None:
        if (torch := sys.modules.get("torch")) is None:
            return
        StepWatch._open.add(self)
        if StepWatch._hook is not None:
            return
        from torch.optim.optimizer import register_optimizer_step_post_hook

        steps: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()

        def mark(optimizer: Any, *arguments: Any) -> None:
            if not torch.compiler.is_compiling():
                _mark(optimizer, steps.setdefault(optimizer, {}))

        StepWatch._hook = register_optimizer_step_post_hook(mark)

    def close(self) -> None:
        StepWatch._open.discard(self)
        if StepWatch._hook is not None and not StepWatch._open:
            StepWatch._hook.remove()
            StepWatch._hook = None


def _mark(optimizer: Any, steps: dict[int, int]) -> None:
    """Mark the gradients of a step. `steps` counts, by each parameter's `id`, the steps that met a new gradient."""
    plain = sys.modules["torch"].Tensor
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            marks, version = gradient.__dict__, gradient._version
            if type(gradient) is not plain and is_sharded(gradient):
                _mark_shard(parameter, gradient)
            elif _SPENT_AT in marks:
                keep(parameter)
            elif not gradient.requires_grad:  # with `create_graph`, torch adds into a new tensor
                count = steps[id(parameter)] = steps.get(id(parameter), 0) + 1
                marks[_DOOMED] = count >= _STEPS_TO_TELL
            marks[_SPENT_AT] = version


def _mark_shard(parameter: Any, gradient: Any) -> None:
    """Count it as kept, which makes a gap, only if it has changed between two steps. FSDP adds to the local tensor."""
    versions = gradient._version, gradient._local_tensor._version
    if gradient.__dict__.setdefault(_SHARD_AT, versions) != versions:
        keep(parameter)


def may_be_trained(tensor: Any) -> bool:
    """Return True for a tensor that takes gradients, or for a parameter, which the loop may thaw."""
    return bool(tensor.requires_grad) or type(tensor).__name__ == "Parameter"


def keep(parameter: Any) -> None:
    parameter.__dict__[_KEPT] = True


def is_kept(parameter: Any) -> bool:
    return _KEPT in parameter.__dict__


def was_stepped(gradient: Any) -> bool:
    """Return True if a step has met this tensor, whatever it holds now."""
    return _SPENT_AT in gradient.__dict__


def is_spent(gradient: Any) -> bool:
    return bool(gradient.__dict__.get(_SPENT_AT) == gradient._version)


def is_doomed(parameter: Any) -> bool:
    """Return True if its gradient is spent, and the loop has been seen to discard such a one."""
    return bool(parameter.grad.__dict__.get(_DOOMED)) and is_spent(parameter.grad) and not is_kept(parameter)


def set_stepped(gradient: Any, *, has_been: bool) -> None:
    """Say of a restored gradient whether a step had met the saved one."""
    gradient.__dict__.pop(_DOOMED, None)
    gradient.__dict__.pop(_SPENT_AT, None)
    if has_been:
        gradient.__dict__[_SPENT_AT] = gradient._version


def awaits_backward(tensor: Any) -> bool:
    """Return True if a tensor comes from a forward pass whose graph a backward pass could still use."""
    unread, seen, steps = collections.deque([tensor.grad_fn]), {None, tensor.grad_fn}, 0
    while unread and len(seen) < _GRAPH_NODES:
        node = unread.popleft()
        for name in _saved_by(node.__class__):
            try:
                if getattr(getattr(node, name), "unpack_hook", None) is None:  # a hook might run the forward pass again
                    getattr(node, name.removeprefix("_raw"), None)
            except RuntimeError:  # a backward pass has freed it, or a step has changed it
                return False
        steps += bool(_saved_by(node.__class__))
        unread += (inputs := {one for one, _ in node.next_functions} - seen)
        seen |= inputs
    return steps > (1 if tensor.numel() == 1 else 0)  # `alpha = log_alpha.exp()` is no forward pass


@functools.lru_cache(maxsize=1024)
def _saved_by(cls: Any) -> list[str]:
    return [name for name in dir(cls) if name.startswith("_raw_saved_")]


def put(parameter: Any, saved: Any) -> None:
    """Give a parameter its saved gradient.

    That goes into the tensor that is there, if it fits: DDP's buckets and captured graphs hold that one.
    """
    live = parameter.grad
    if live is not None and not live.is_sparse and not saved.is_sparse and live.shape == saved.shape:
        live.detach().copy_(saved)
    else:
        parameter.grad = saved.to(parameter.device)
