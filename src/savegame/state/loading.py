"""The two ways of reading items: into new values, and into live objects."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from savegame.arrays import Leaf
from savegame.errors import CorruptCheckpointError, SavegameError, StateMismatchError
from savegame.format import nodes
from savegame.format.manifest import RANDOM_ITEM, TRAINING_ITEM, Item
from savegame.format.nodes import Node, matches
from savegame.state import items, planner, records
from savegame.state.context import Action, At, Context, Findings, Source
from savegame.state.edits import NOTHING_HELD, Held
from savegame.state.handlers.base import MISSING, Place
from savegame.state.handlers.optimizers import ParameterNames
from savegame.state.start import LoopStart
from savegame.state.training_plan import TrainingPlan
from savegame.state.trees import TreePlanner
from savegame.store import reader

log = logging.getLogger("savegame")

_NO_DTENSOR = "saved sharded, but there is no live DTensor; build it first, or give its optimizer as an item"


def load(
    folder: reader.Folder | None,
    saved: Mapping[str, Item],
    wanted: Mapping[str, Node],
    *,
    device: Any = None,
    types: Iterable[type] = (),
) -> dict[str, Any]:
    """Decode one node of each of the `wanted` items, reading only the arrays that it reaches."""
    context = Context(TreePlanner, Source(folder, dict(saved)), records.Classes(types), device=device or "cpu")
    try:
        plans = [
            planner.planner_of(context, name).plan(node, MISSING, name, planner.NEW) for name, node in wanted.items()
        ]
        return dict(zip(wanted, planner.read_now(context, plans), strict=True))
    except SavegameError:
        raise
    except Exception as error:  # well-formed nodes with senseless contents can make a constructor raise anything
        problem = f"{type(error).__name__}: {error!s:.400}"
        raise CorruptCheckpointError(f"{folder}: {', '.join(wanted)} is malformed: {problem}") from error


def plain_value(node: Node) -> Any:
    """Of a node without arrays or references."""
    return load(None, {"value": Item(node, [], [])}, {"value": node})["value"]


class Restore:
    """A restore in three stages: making it checks the structure, `read` fills arrays, `apply` does the rest."""

    def __init__(
        self,
        source: Source,
        state: Mapping[str, Any],
        start: LoopStart,
        *,
        types: Iterable[type] = (),
        skip: tuple[str, ...] = (),
        allow_new: tuple[str, ...] = (),
        held: Held = NOTHING_HELD,
        partial: bool = False,
        in_env: bool = False,
        alone: bool = False,
    ) -> None:
        """With `partial`, saved items may go without a live object, and modules keep their mode.

        `alone` is for a part, which has no item for what training left in modules.
        It raises nothing for what does not fit: `check` does.
        """
        start.origins.prune()
        start.origins.release()
        self._state, self._saved, self._partial = state, dict(source.items), partial
        self._alone = alone
        classes = records.Classes((*start.classes, *types))
        self._context = context = Context(
            TreePlanner, source, classes, start, skip=skip, allow_new=allow_new, held=held
        )
        context.sets_modes = not partial
        self.findings: Findings = context.findings
        self.modules = context.modules
        self._actions: list[Action] = []
        self._passes: list[dict[str, dict[int, Leaf]]] = []
        self._plan(At(Place.FIXED, in_env=in_env))
        # The devices that tensors were saved from and are restored to, where those differ.
        wants = (want for want in context.placement.wants.values() if want.offers)
        pairs = {(want.spec.device or "cpu", want.offers[0].leaf.device) for want in wants}
        self.moved = {pair for pair in pairs if pair[0] != pair[1]} | context.placement.arrivals.changes

    @contextmanager
    def _planning(self, name: str) -> Iterator[None]:
        try:
            yield
        except SavegameError:
            raise
        except Exception as error:  # a manifest can hold anything in an object's `info` or class name
            raise StateMismatchError(
                f"{self._context.source}: {name} is malformed, or does not fit the live object: "
                f"{type(error).__name__}: {error}"
            ) from error

    def _plan(self, at: At) -> None:
        context, saved, state = self._context, self._saved, self._state
        names = sorted((name for name in state if name in saved), key=lambda name: name == RANDOM_ITEM)
        has_training = not (self._partial or self._alone) and any(item.origins is not None for item in saved.values())
        restored = (*names, *[TRAINING_ITEM] * (has_training and TRAINING_ITEM in saved))
        with self._planning(", ".join(names)):
            context.twins.add({name: (saved[name], name) for name in restored}, context.is_skipped)
        trees = {name: {"t": "list", "v": tree} if type(tree := saved[name].tree) is list else tree for name in names}
        for name in reversed(names):
            if not context.is_skipped(name):
                context.twins.take(items.unwrap(state[name]), (planner.planner_of(context, name), trees[name]))
        for name in names:  # the generators come last, since the others may draw numbers
            with self._planning(name):
                self._actions.append(planner.planner_of(context, name).plan(trees[name], state[name], name, at))
        with self._planning(", ".join(names)):
            planner.plan_referred(context)
            if has_training:
                self._actions.insert(len(names) - (RANDOM_ITEM in names), TrainingPlan(context).apply)
                planner.plan_referred(context)
            self._compare(names)
            if not context.findings.problems:
                planner.settle(context)

    def _compare(self, names: list[str]) -> None:
        """Find what does not fit but only shows in the items as a whole."""
        context, saved = self._context, self._saved
        parameter_names = ParameterNames(context.modules if context.optimizers else ())
        for path, optimizer, described in context.optimizers:
            context.findings.problems += parameter_names.differences(optimizer, described, path)
        for name in names:
            self._compare_shapes(name)
        for name in self._state:
            if name not in saved and not context.keeps(name):
                context.unsaved(name, "in `state`, but not saved")
        if context.start.has_shards:  # a whole tensor in a DTensor's place would only fail later, at its first use
            wants = (want for want in context.placement.wants.values() if not want.offers)
            context.findings.problems += ((one.spec.name, _NO_DTENSOR) for one in wants if one.spec.shards is not None)
        for name in () if self._partial else saved:
            if name not in self._state and name != TRAINING_ITEM and not context.skips(name):
                context.problem(name, "saved, but not in `state`")

    def _compare_shapes(self, name: str) -> None:
        """An array that training never resized has its shape from the script, and must have it still."""
        context, shapes = self._context, self._context.start.shapes.get(name)
        known = {path for path, _ in context.findings.problems}
        for path, text in shapes.differences(self._saved[name].arrays) if shapes else ():
            if (
                path not in known
                and not context.held.covers(path)
                and not context.is_skipped(path)
                and not context.may_be_new(path)
            ):
                context.problem(path, text)
        for path in shapes.firsts.unsaved(self._saved[name].arrays) if shapes else ():
            if (
                not any(matches(path, one) for one in known)
                and not context.held.covers(path)
                and not context.keeps(path)
            ):
                context.unsaved(path)

    def check(self) -> None:
        """Raise unless the checkpoint fits the live objects, and its files are there."""
        context = self._context
        if context.findings.problems:
            text = _explain(context.source, context.findings, [*self._state, *self._saved], self._partial)
            context.close()
            raise StateMismatchError(text)
        self._passes = [context.placement.targets()]
        for name, index, region in context.shards.targets:
            self._add_target(name, index, region)
        on_host: dict[str, list[int]] = {}
        for want in context.placement.wants.values():
            if want.read_into is not None and want.read_into.device == "cpu" and not want.is_direct:
                on_host.setdefault(want.item, []).append(want.index)
        for targets in self._passes:
            context.source.check(targets, on_host)

    def warn_of_idle_skips(self) -> None:
        for pattern in self._context.skip:
            if not any(matches(path, pattern) for path in self.findings.skipped):
                log.warning("skip=%r names nothing in %s.", pattern, self._context.source)

    def _add_target(self, name: str, index: int, leaf: Leaf) -> None:
        """An array that is wanted in two places is read twice."""
        if index in self._passes[-1].get(name, ()):
            self._passes.append({})
        next(one for one in self._passes if index not in one.get(name, ())).setdefault(name, {})[index] = leaf

    def read(self) -> None:
        """Writes to live arrays only, and only to those that a restore from an older checkpoint would write too."""
        for targets in self._passes:
            self._context.source.read(targets)

    def apply(self) -> None:
        context, actions = self._context, self._actions
        self._actions, self._passes, self._state = [], [], {}
        kept = _kept_hyperparameters(context)
        try:
            planner.run(context, actions)
            for optimizer, number, key, value in kept:
                optimizer.param_groups[number][key] = value
        except Exception as error:
            kind = type(error) if isinstance(error, SavegameError) else StateMismatchError
            raise kind(
                f"Restoring {context.source} failed part-way, so the live objects are now undefined. "
                f"{type(error).__name__}: {error}"
            ) from error
        context.start.is_now = False
        for name, item in self._saved.items():
            if item.origins is not None and name in context.start.shapes:
                context.start.shapes[name].restored(item.arrays)


def _kept_hyperparameters(context: Context) -> list[tuple[Any, int, str, Any]]:
    """Those that stay the script's. A wrapper or a module may restore the optimizer too, under another path."""
    return [
        (optimizer, number, key, value)
        for path, optimizer, _ in context.optimizers
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if (own := f"{path}.param_groups.{number}.{key}") in context.held.kept or (context.skip and context.skips(own))
    ]


def _explain(source: Source, findings: Findings, names: list[str], partial: bool) -> str:
    problems = list(dict.fromkeys(findings.problems))
    width = min(60, max(len(path) for path, _ in problems))
    lines = [f"{source} does not fit the live objects:", *(f"  {path:{width}}  {text}" for path, text in problems)]
    new = [path for path, _ in problems if path in findings.unsaved]
    changed = [path for path, _ in problems if path not in new]
    owners = [path if path in findings.absent else _owner(path, names, source) for path in changed]
    remedies = ["savegame.warm_start() to load what fits"] if changed or partial else []
    if not partial:
        remedies += [f"resume(skip={_listed(owners)}) to keep the live values"] if changed else []
        remedies += [f"resume(allow_new={_listed(new)}) for what was added since"] if new else []
    return "\n".join([*lines, f"Use {', or '.join(remedies)}."])


def _owner(path: str, names: list[str], source: Source) -> str:
    """What to skip for a problem at this path: its item, or only its variable in an item of variables."""
    name = next((name for name in names if f"{path}.".startswith(f"{name}.")), path)
    tree: Any = source.items[name].tree if name in source.items else None
    if name != path and nodes.tag_of(tree) == "object" and tree["kind"] == "attrs":
        return nodes.join(name, path[len(name) + 1 :].partition(".")[0])
    return name


def _listed(names: list[str]) -> str:
    return "[" + ", ".join(f'"{name}"' for name in dict.fromkeys(names)) + "]"
