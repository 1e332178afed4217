"""Loads modules from a .pt file of ML-Agents' or from a checkpoint: all of them, or what fits."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mlagents.torch_utils import torch

from savegame import Checkpoint, CheckpointNotFoundError, Run, StateMismatchError, read_foreign
from savegame.integrations.mlagents._files import native

log = logging.getLogger("savegame")


def load(modules: Mapping[str, Any], source: str | Path, *, strict: bool) -> None:
    """Load `source` into the modules. If `strict`, any difference is an error and nothing is touched."""
    saved = _read(source, modules)
    problems, actions = [], []
    for name, module in modules.items():
        if name not in saved:
            problems.append(f"{name}: not saved")
        elif isinstance(module, torch.nn.Module):
            fitting, differences = _fitting_weights(module, saved[name])
            problems += (f"{name}.{difference}" for difference in differences)
            actions.append(partial(module.load_state_dict, fitting, strict=False))
        elif isinstance(module, torch.optim.Optimizer) and not _optimizer_fits(module, saved[name]):
            problems.append(f"{name}: saved for other parameters")
        else:
            actions.append(partial(module.load_state_dict, saved[name]))
    listed = "".join(f"\n  {problem}" for problem in problems)
    if problems and strict:
        raise StateMismatchError(
            f"{source} does not fit the live objects:{listed}\nUse --initialize-from with a new run id to load what "
            "fits, or set the savegame option strict to false."
        )
    if problems:
        log.warning("Part of %s does not fit, and the live values stay for it:%s", source, listed)
    for action in actions:
        action()


def _read(source: str | Path, modules: Mapping[str, Any]) -> Mapping[str, Any]:
    if Path(source).is_file():
        saved = read_foreign(source)
    else:
        if Path(source).name.startswith("step-") or Path(source, "manifest.json").exists():
            checkpoints = [Checkpoint(source)]
        else:
            checkpoints = [checkpoint for checkpoint in Run(source).checkpoints if checkpoint.healthy]
        if not checkpoints:
            raise CheckpointNotFoundError(f"{source} holds no usable checkpoint. Name a .pt file or a savegame folder.")
        saved = native(checkpoints[-1], modules)
    if not isinstance(saved, Mapping) or not any(name in saved for name in modules):
        raise StateMismatchError(f"{source} is not from ML-Agents: it holds none of {', '.join(modules)}.")
    return saved


def _fitting_weights(module: Any, saved: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    live = module.state_dict()
    fitting, differences = {}, [f"{key}: live, but not saved" for key in live if key not in saved]
    for key, tensor in saved.items():
        if key not in live:
            differences.append(f"{key}: saved, but not live")
        elif tensor.shape != live[key].shape:
            differences.append(f"{key}: saved {tuple(tensor.shape)}, live {tuple(live[key].shape)}")
        else:
            fitting[key] = tensor
    return fitting, differences


def _optimizer_fits(optimizer: Any, saved: Mapping[str, Any]) -> bool:
    """Compare the shapes of the slots. torch would load any without a word, and fail at the next update."""
    numbers = [group["params"] for group in saved["param_groups"]]
    parameters = [group["params"] for group in optimizer.param_groups]
    return list(map(len, numbers)) == list(map(len, parameters)) and all(
        slot.shape == parameter.shape
        for group in zip(numbers, parameters, strict=True)
        for number, parameter in zip(*group, strict=True)
        for slot in saved["state"].get(number, {}).values()
        if torch.is_tensor(slot) and slot.dim()
    )
