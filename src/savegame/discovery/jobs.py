"""Gives each job of Hydra's `--multirun` a run of its own."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterable

_MOST_LETTERS = 120


def directory_for(directory: str) -> str:
    """Return the subfolder for the job that is running, or `directory` itself outside a multirun."""
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return directory
    config = module.HydraConfig.get()
    if "num" not in config.job:  # only the jobs of a sweep are numbered
        return directory
    overrides = sys.modules["omegaconf"].OmegaConf.to_container(config.overrides.task, resolve=False)
    return os.path.join(directory, folder_name(overrides))


def folder_name(overrides: Iterable[str]) -> str:
    """Turn ["seed=1", "lr=0.1"] into "lr=0.1,seed=1". A name that had to be changed gets a hash, to stay unique."""
    text = ",".join(sorted(overrides)) or "default"
    name = re.sub(r"[^A-Za-z0-9_=,.+@-]", "_", text)[:_MOST_LETTERS]
    return name if name == text else f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
