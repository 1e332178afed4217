"""The two ways of reading items: into new values, and into live objects."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from savegame.arrays import Leaf
from savegame.errors import SavegameError, StateMismatchError
from savegame.format import nodes, records
from savegame.format.decode import Decoder
from savegame.format.manifest import RANDOM_ITEM, Item
from savegame.format.nodes import Node, matches
from savegame.state import arrays, kinds, sharded
from savegame.state.arrays import NewArrays
from savegame.state.capture import Capture
from savegame.state.context import Context
from savegame.state.kinds import Place
from savegame.state.restore import ItemPlan
from savegame.store import reader

log = logging.getLogger("savegame")

_NO_DTENSOR = "saved sharded, but there is no live DTensor; build it first, or give its optimizer as an item"


def load(
    folder: reader.Folder,
    saved: Mapping[str, Item],
    wanted: Mapping[str, Node],
    *,
    device: Any = None,
    types: Iterable[type] = (),
) -> dict[str, Any]:
    """Decode one node of each of the `wanted` items, reading only the arrays below it."""
    new = {name: NewArrays(saved[name]) for name in wanted}
    indexes = {name: {new[name].root(index) for index in nodes.arrays_in(node)} for name, node in wanted.items()}
    reader.check_sizes(folder, saved, indexes)
    if str(device or "cpu") == "cpu":
        reader.check_memory(folder, saved, indexes)
    for name in wanted:
        for index in indexes[name]:
            new[name].request(index, device or "cpu")
    reader.read(folder, saved, {name: new[name].targets for name in wanted})
    classes = records.Classes(types)
    return {
        name: Decoder(new[name].value, classes, kinds.rebuild).value(node, f"{folder}: {name}")
        for name, node in wanted.items()
    }


class Restore:
    """A restore in three stages: making it checks the structure, `read` fills arrays, `apply` does the rest."""

    def __init__(
        self,
        folder: reader.Folder,
        saved: Mapping[str, Item],
        state: Mapping[str, Any],
        *,
        types: Iterable[type] = (),
        skip: tuple[str, ...] = (),
        allow_new: tuple[str, ...] = (),
        partial: bool = False,
    ) -> None:
        """With `partial`, saved items may go without a live object, and modules keep their mode."""
        capture = Capture(among_ranks=True)
        capture.items(state)  # for the classes and parameter names that the live objects show
        if capture.shards or any(map(_steps_shards, capture.optimizers)):
            capture.saved += (spec for item in saved.values() for spec in item.arrays)
        classes = records.Classes((*capture.classes, *types))
        self.context = context = Context(folder, capture, classes, skip, allow_new, set_modes=not partial)
        self._saved = saved
        self._actions = []
        new = {}
        for name in sorted(state, key=lambda name: name == RANDOM_ITEM):  # last: the others may draw numbers
            if name in saved:
                plan = ItemPlan(context, name, saved[name])
                try:
                    self._actions.append(plan.plan(state[name], saved[name].tree, name, Place.FIXED))
                except SavegameError:
                    raise
                except Exception as error:  # a manifest can hold anything in an object's `info` or class name
                    raise StateMismatchError(
                        f"{folder}: {name} is malformed, or does not fit the live object: "
                        f"{type(error).__name__}: {error}"
                    ) from error
                new[name] = plan.new
            elif not context.keeps(name):
                context.problems.append((name, "in `state`, but not saved"))
        if capture.shards:  # a whole tensor in a DTensor's place would only fail later, at its first use
            specs = (saved[name].arrays[index] for name, its in new.items() for index in its.targets)
            context.problems += ((spec.name, _NO_DTENSOR) for spec in specs if spec.shards is not None)
        if not partial:
            unwanted = [name for name in saved if name not in state and not context.skips(name)]
            context.problems += ((name, "saved, but not in `state`") for name in unwanted)
        if context.problems:
            raise StateMismatchError(_explain(folder, context.problems, [*state, *saved], partial))
        for pattern in skip:
            if not any(matches(path, pattern) for path in context.skipped):
                log.warning("skip=%r names nothing in %s.", pattern, folder)
        self._passes = [arrays.settle(context.claims, new)]
        for name, index, region in context.shards.targets:
            self._add_target(name, index, region)
        for targets in self._passes:
            reader.check_sizes(folder, saved, targets)
        on_host = {name: [i for i, leaf in its.targets.items() if leaf.device == "cpu"] for name, its in new.items()}
        reader.check_memory(folder, saved, on_host)

    def _add_target(self, name: str, index: int, leaf: Leaf) -> None:
        """An array that is wanted in two places is read twice."""
        if index in self._passes[-1].get(name, ()):
            self._passes.append({})
        next(one for one in self._passes if index not in one.get(name, ())).setdefault(name, {})[index] = leaf

    def read(self) -> None:
        """Writes to live arrays only, and only to those that a restore from an older checkpoint would write too."""
        for targets in self._passes:
            reader.read(self.context.folder, self._saved, targets)

    def apply(self) -> None:
        try:
            for action in self._actions:
                action()
        except Exception as error:
            kind = type(error) if isinstance(error, SavegameError) else StateMismatchError
            raise kind(
                f"Restoring {self.context.folder} failed part-way, so the live objects are now undefined. "
                f"{type(error).__name__}: {error}"
            ) from error


def _steps_shards(found: tuple[Any, Any]) -> bool:
    return any(sharded.is_sharded(parameter) for group in found[0].param_groups for parameter in group["params"])


def _explain(folder: reader.Folder, problems: list[tuple[str, str]], names: list[str], partial: bool) -> str:
    problems = list(dict.fromkeys(problems))
    width = min(60, max(len(path) for path, _ in problems))
    lines = [f"{folder} does not fit the live objects:", *(f"  {path:{width}}  {text}" for path, text in problems)]
    new = [path for path, text in problems if text.endswith("but not saved")]
    changed = [path for path, _ in problems if path not in new]
    owners = [next((name for name in names if f"{path}.".startswith(f"{name}.")), path) for path in changed]
    remedies = ["savegame.warm_start() to load what fits"] if changed or partial else []
    if not partial:
        remedies += [f"resume(skip={_listed(owners)}) to keep the live values"] if changed else []
        remedies += [f"resume(allow_new={_listed(new)}) for what was added since"] if new else []
    return "\n".join([*lines, f"Use {', or '.join(remedies)}."])


def _listed(names: list[str]) -> str:
    return "[" + ", ".join(f'"{name}"' for name in dict.fromkeys(names)) + "]"
