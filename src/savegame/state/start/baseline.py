"""The *baseline*: what is remembered from the moment when the loop starts, and that every save is compared with.

The *census* is all that a run can reach beyond the states of its items (`state/census/`).
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from savegame.format.manifest import TRAINING_ITEM
from savegame.format.paths import matches
from savegame.saved.source import Source
from savegame.state.capturing.capture import Capture
from savegame.state.capturing.holders import Firsts
from savegame.state.capturing.known_code import KnownCode
from savegame.state.census.taking import Census
from savegame.state.kinds import outputs
from savegame.state.objects.lineage import class_name
from savegame.state.start.givens import Givens, Since
from savegame.state.start.origins import Origins
from savegame.state.start.settings import Settings
from savegame.state.start.shapes import Shapes
from savegame.state.start.texts import Texts


def _globals_of_script() -> set[str]:
    return set(getattr(sys.modules.get("__main__"), "__dict__", ()))


@dataclass
class Baseline:
    origins: Origins = field(default_factory=Origins)  # which objects there were
    census: Census | None = None  # what else could be reached
    code: KnownCode = field(default_factory=KnownCode)
    settings: Settings = field(default_factory=Settings)  # the plain values, by path
    givens: Givens | None = None  # what the process was given
    texts: Texts = field(default_factory=Texts)
    firsts: Firsts = field(default_factory=Firsts)  # the attributes and members of modules and optimizers
    shapes: dict[str, Shapes] = field(default_factory=dict)  # of the arrays, by item
    classes: dict[int, type] = field(default_factory=dict)  # that the live values have shown, then or since
    handled: dict[str, Any] = field(default_factory=dict)  # the class of each object with a handler, by path
    layouts: dict[str, str] = field(default_factory=dict)  # of each env, by path
    generators: list[tuple[str, str, Any]] = field(default_factory=list)  # copies, each with its item and path
    modules: set[str] = field(default_factory=lambda: set(sys.modules))
    names: set[str] = field(default_factory=_globals_of_script)
    class_names: set[str] = field(default_factory=set)  # of all that existed, which tells a function's own classes
    scripts_items: set[str] = field(default_factory=set)  # that the script had a variable for
    told: set[str] = field(default_factory=set)  # the reasons of the gaps that were warned of
    made_outputs: set[str] = field(default_factory=set)  # the paths of those that a save has met
    # By `id`: the code and the outputs that the last save or restore met.
    last_code: weakref.WeakValueDictionary[int, Any] = field(default_factory=weakref.WeakValueDictionary)
    sets: set[int] = field(default_factory=set)  # the hash of the members of each set
    has_shards: bool = False
    is_now: bool = True  # nothing was saved or restored since

    @property
    def imports(self) -> set[str]:
        """The modules that the program's code may import later on."""
        return self.census.imports if self.census else set()

    def since(self, then: Mapping[str, str]) -> Since:
        """Compare with the `givens` of a manifest."""
        return self.givens.since(then) if self.givens else Since()

    def prune(self) -> None:
        """Let go of the objects that training has dropped. Call it while no capture holds the others."""
        for number in self.origins.prune():
            self.firsts.pop(number, None)

    def note_code(self, capture: Capture) -> None:
        """Remember the code and the outputs of a save or a restore, for `add_code_between_calls`."""
        self.last_code.clear()
        for _, _, value in capture.code:
            with suppress(TypeError):  # it cannot be referred to weakly
                self.last_code[id(value)] = value

    def add_code_between_calls(self, capture: Capture) -> None:
        """Take the code and the outputs that have come since the last save or restore for the script's set-up."""
        for path, name, value in capture.code:
            is_new = id(value) not in self.last_code and not outputs.is_method(value)
            if (is_new or outputs.has_own_run(value)) and not self.code.is_unchanged(path, name, value):
                self.code.add(path, name, value)

    def label_classes(self, capture: Capture) -> None:
        """Say which class a table has where several share a name, as those do that one function has made."""
        names = Counter(map(class_name, self.classes.values()))
        for rows in capture.walked.rows if len(names) < len(self.classes) else ():
            if rows.table.type == "record" and names[rows.table.head["class"]] > 1:
                if label := self.code.label_of(type(rows.values[0])):
                    rows.table.head = {**rows.table.head, "label": label}

    def items_let_go(self) -> set[str]:
        """Return the items that the script once had a variable for. Call it while no copy of `state` holds them."""
        held = {name for name in self.shapes if self.origins.is_scripts(name)}
        self.scripts_items |= held
        return self.scripts_items - held

    def shapes_differ(self, source: Source, path: str) -> str | None:
        """Return how an attribute's array, which training changed but never resized, now begins with another shape."""
        shapes = self.shapes.get(TRAINING_ITEM)
        found = shapes.differences(source.items[TRAINING_ITEM].arrays) if shapes else ()
        return next((text for name, text in found if matches(name, path)), None)
