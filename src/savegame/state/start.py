"""What is remembered from the moment when the loop starts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from savegame.state.origins import Origins
from savegame.state.shapes import Shapes
from savegame.state.training import Baselines


@dataclass
class LoopStart:
    """A `Capture` with `starts` fills it in."""

    origins: Origins = field(default_factory=Origins)
    baselines: Baselines = field(default_factory=dict)
    shapes: dict[str, Shapes] = field(default_factory=dict)  # by item
    classes: set[type] = field(default_factory=set)  # that the live values have shown, then or since
    has_shards: bool = False
    has_weights: bool = False  # a module or an optimizer
    is_now: bool = True  # nothing was saved or restored since

    def home_of(self, root: Any, path: str) -> str:
        """Of a module or tensor that lies at `path` now."""
        origin = self.origins.by_id.get(id(root))
        return path if origin is None or origin.home is None else origin.home
