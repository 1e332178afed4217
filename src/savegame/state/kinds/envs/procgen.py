"""Procgen's games, which give their state as bytes. That includes their generators and the last observation."""

from __future__ import annotations

from typing import Any

import numpy as np


def capture(env: Any) -> tuple[dict[str, Any], str | None]:
    return {"games": [np.frombuffer(bytearray(game), np.uint8) for game in env.get_state()]}, None


def restore(env: Any, state: dict[str, Any]) -> None:
    if len(state["games"]) != env.num:
        raise ValueError(f"saved {len(state['games'])} games, live {env.num}")
    env.set_state([game.tobytes() for game in state["games"]])
