"""What is remembered from the moment when the loop starts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from savegame.format.manifest import Gap
from savegame.state.origins import Origins
from savegame.state.settings import Settings
from savegame.state.shapes import Shapes
from savegame.state.training import Baselines


@dataclass
class LoopStart:
    """A `Capture` with `starts` fills it in."""

    origins: Origins = field(default_factory=Origins)
    baselines: Baselines = field(default_factory=dict)
    shapes: dict[str, Shapes] = field(default_factory=dict)  # by item
    settings: Settings = field(default_factory=Settings)
    classes: set[type] = field(default_factory=set)  # that the live values have shown, then or since
    scripts_items: set[str] = field(default_factory=set)  # that the script had a variable for
    let_go: set[str] = field(default_factory=set)  # of those, the ones that it no longer holds
    told: set[str] = field(default_factory=set)  # the reasons of the gaps that were warned of
    unbuilt: list[Gap] = field(default_factory=list)  # what the last capture met, and a restart will lack
    has_shards: bool = False
    has_weights: bool = False  # a module, an optimizer, or JAX arrays that are named like theirs
    is_now: bool = True  # nothing was saved or restored since

    def note_holders(self) -> None:
        """At the start and before each save, while no capture and no copy of `state` holds the items."""
        held = {name for name in self.shapes if self.origins.is_scripts(name)}
        self.scripts_items |= held
        self.let_go = self.scripts_items - held

    def home_of(self, root: Any, path: str) -> str:
        """Of a module or tensor that lies at `path` now."""
        origin = self.origins.by_id.get(id(root))
        return path if origin is None or origin.home is None else origin.home
