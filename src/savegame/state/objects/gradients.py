"""Tells the gradients that an optimizer has used from those that it is yet to use."""

from __future__ import annotations

import collections
import functools
import sys
from typing import Any

_SPENT_AT = "_savegame_spent_at"  # on a gradient: its version when a step used it. Any backward pass raises that.
_GRAPH_NODES = 256  # how many are looked at


class StepWatch:
    """While it is open, every optimizer's step marks its gradients. One that has no mark counts as pending."""

    def __init__(self) -> None:
        self._hook: Any = None

    def open(self) -> None:
        if self._hook is not None or (torch := sys.modules.get("torch")) is None:
            return
        from torch.optim.optimizer import register_optimizer_step_post_hook

        is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling  # before torch 2.3

        def mark(optimizer: Any, *arguments: Any) -> None:
            for group in () if is_compiling() else optimizer.param_groups:
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is not None:
                        setattr(gradient, _SPENT_AT, gradient._version)

        self._hook = register_optimizer_step_post_hook(mark)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None


def is_spent(gradient: Any) -> bool:
    return bool(getattr(gradient, _SPENT_AT, None) == gradient._version)


def awaits_backward(tensor: Any) -> bool:
    """Whether it comes from a forward pass whose graph a backward pass could still use."""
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


def zero(parameter: Any) -> None:
    """Stands in for a spent gradient. After `zero_grad(set_to_none=False)`, a step moves only what has one."""
    if parameter.grad is None:
        parameter.grad = sys.modules["torch"].zeros_like(parameter)
        setattr(parameter.grad, _SPENT_AT, parameter.grad._version)


def put(parameter: Any, saved: Any) -> None:
    """Into the tensor that is there, if it fits: DDP's buckets and captured graphs hold that one."""
    live = parameter.grad
    if live is not None and not live.is_sparse and not saved.is_sparse and live.shape == saved.shape:
        live.detach().copy_(saved)
    else:
        parameter.grad = saved.to(parameter.device)
