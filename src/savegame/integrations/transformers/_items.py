"""The items that both callbacks make of what a trainer hands them."""

from __future__ import annotations

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer


def optimization_items(optimizer: Any, lr_scheduler: Any, accelerator: Any) -> dict[str, Any]:
    while isinstance(optimizer, AcceleratedOptimizer):  # the real one is checked against its parameters
        optimizer = optimizer.optimizer
    found = {"optimizer": optimizer, "lr_scheduler": lr_scheduler, "scaler": getattr(accelerator, "scaler", None)}
    return {name: item for name, item in found.items() if item is not None}
