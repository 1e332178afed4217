"""What planning a restore finds out, and the words for what does not fit."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from savegame.arrays import is_array, leaf_of
from savegame.format import nodes, records
from savegame.format.nodes import Node, matches
from savegame.state import items, sharded
from savegame.state.arrays import Claim
from savegame.state.capture import Capture
from savegame.state.kinds import MISSING
from savegame.store import reader


@dataclass
class Context:
    """What the plans of all items share."""

    folder: reader.Folder
    capture: Capture
    classes: records.Classes
    skip: tuple[str, ...] = ()
    allow_new: tuple[str, ...] = ()
    set_modes: bool = True  # of modules: training or evaluation
    claims: list[Claim] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    overwritten: list[tuple[str, Any, Any]] = field(default_factory=list)  # path, live value, saved value
    shards: sharded.Reads = field(default_factory=sharded.Reads)

    def skips(self, path: str) -> bool:
        if any(matches(path, pattern) for pattern in self.skip):
            self.skipped.append(path)
            return True
        return False

    def may_be_new(self, path: str) -> bool:
        return any(matches(path, pattern) for pattern in self.allow_new)

    def keeps(self, path: str) -> bool:
        """Whether a live value with nothing saved may stay as it is."""
        if self.skips(path):
            return True
        if self.may_be_new(path):
            self.new.append(path)
            return True
        return False


def live_name(live: Any) -> str:
    return "attrs(...)" if isinstance(live, items.Attrs) else "nothing" if live is MISSING else type(live).__name__


def saved_name(node: Node) -> str:
    tag = nodes.tag_of(node)
    if tag == "object" and node["kind"] == "attrs":
        return "attrs(...)"
    if tag in ("object", "record"):
        return str(node["class"].partition(":")[2])
    return f"generator {node['kind']}" if tag == "generator" else type(node).__name__ if tag == "plain" else tag


def array_difference(live: Any, spec: Any) -> str:
    if not is_array(live):
        return f"saved an array {spec.shape}, live {live_name(live)}"
    leaf = leaf_of(live)
    if leaf.shape != spec.shape:
        return f"saved {spec.shape}, live {leaf.shape}"
    return (
        f"saved {spec.dtype}, live {leaf.dtype}" if leaf.dtype != spec.dtype else f"saved {spec.kind}, live {leaf.kind}"
    )
