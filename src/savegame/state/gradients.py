"""Tells the gradients that an optimizer has used from those that it is yet to use."""

from __future__ import annotations

import sys
from typing import Any

_SPENT_AT = "_savegame_spent_at"  # on a gradient: its version when a step used it. Any backward pass raises that.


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
