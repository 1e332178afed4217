"""The two ways of reading items: into new values, and into live objects.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *twin* is what a restarted
script builds in place of an object of the start (`state/start/origins.py`). A *want* is a saved array that the restore
needs (`wants.py`). An object's *home* is the path at which it began (`state/start/origins.py`). *Extras* are what
training has done to an object beyond its own state (`state/capturing/extras.py`).
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from savegame.arrays import Leaf
from savegame.errors import SavegameError, StateMismatchError
from savegame.format.graph import Node
from savegame.format.manifest import RANDOM_ITEM, TRAINING_ITEM, Gap
from savegame.format.paths import matches
from savegame.saved.digest import digest_of_leaf
from savegame.saved.source import Source
from savegame.state import items, old_envs
from savegame.state.capturing.capture import Capture
from savegame.state.census.taking import Census
from savegame.state.findings import Findings, Rules
from savegame.state.kinds.base import Place
from savegame.state.kinds.optimizers import ParameterNames, is_optimizer
from savegame.state.objects import mapped
from savegame.state.objects.lookup import Classes
from savegame.state.restoring import aftermath, mismatch, pairing_census
from savegame.state.restoring.building import Building
from savegame.state.restoring.measure import Measure
from savegame.state.restoring.pairing import Pairing
from savegame.state.restoring.pairing_census import CensusEntry
from savegame.state.restoring.pairing_extras import Extras
from savegame.state.restoring.pairing_leaves import Leaves
from savegame.state.restoring.pairing_objects import Objects
from savegame.state.restoring.plan import At, Plan
from savegame.state.restoring.wants import Want
from savegame.state.start.baseline import Baseline
from savegame.state.start.edits import Edits
from savegame.state.start.origins import LABEL

log = logging.getLogger("savegame")

_NO_DTENSOR = "saved sharded, but there is no live DTensor; build it first, or give its optimizer as an item"
_OTHER_FILE = "maps the file %s, whose contents have changed since the save"
_NO_BASELINE = Baseline()


def load(
    source: Source, nodes: list[Node], *, device: Any = None, classes: Classes | None = None, as_parts: bool = False
) -> list[Any]:
    """Return the values of some nodes, reading only the arrays that they reach. An object comes back as its state.

    With `as_parts`, a part stays one, for whoever can restore it.
    """
    plan, classes = Plan(source, device or "cpu", loads=True), classes or Classes()

    def read_part(inner: Source, root: Node) -> Any:
        return inner.as_part() if as_parts else load(inner, [root], device=device, classes=classes)[0]

    with source.blamed(", ".join(dict.fromkeys(node.table.item for node in nodes))):
        planners = _Planners(
            Pairing(plan, _NO_BASELINE, classes, Rules()), read_part, _not_while_loading, is_whole=False
        )
        try:
            planners.pairing.need([node.number for node in nodes])
            planners.pairing.run()
            planners.leaves.finish()
            wanted: dict[str, list[int]] = {}
            for want in (want for want in plan.placement.wants.values() if want.view is None):
                wanted.setdefault(want.item, []).append(want.index)
            source.check(wanted, wanted if plan.placement.is_on_host else {})
            planners.settle()
            if problems := planners.pairing.findings.problems:
                raise StateMismatchError(f"{source}: {' '.join(problems[0])}.")
            source.read(plan.placement.targets(), are_new=True)
            building = planners.building = Building(plan)
            found = [building.value(node.number) for node in nodes]
            if gap := next(planners.changed_files(), None):
                raise StateMismatchError(f"{source}: {gap}.")
            return found
        finally:
            planners.close()


def _not_while_loading(*arguments: Any) -> Any:
    raise AssertionError("`load` has no live objects")


class _Hyperparameter(NamedTuple):
    path: str
    optimizer: Any
    group: int
    key: str
    value: Any


class _Planners:
    """The parts that make one plan."""

    def __init__(
        self,
        pairing: Pairing,
        read_part: Callable[[Source, Node], Any],
        plan_old_env: Callable[[Node, Any, str], tuple[Findings, Callable[[], object]]],
        *,
        is_whole: bool,
    ) -> None:
        source, classes = pairing.plan.source, pairing.classes

        def read(node: Node) -> Any:
            return load(source, [node], classes=classes, as_parts=True)[0]

        self.pairing, self.plan = pairing, pairing.plan
        self.plan.placement.maps = pairing.rules.maps
        self.leaves, self.extras = Leaves(pairing, read_part), Extras(pairing, is_whole=is_whole)
        self.objects = Objects(pairing, self.extras, read, plan_old_env, sets_modes=is_whole)
        self.building: Building | None = None

    def settle(self) -> None:
        """Decide where each array goes."""
        source, placement, findings = self.plan.source, self.plan.placement, self.pairing.findings

        def are_equal(*wants: Want) -> bool:
            if any(want.column for want in wants):
                return True  # they are compared once they are read
            return len({digest_of_leaf(source.array(want.item, want.index)) for want in wants}) == 1

        placement.settle(lambda want: not source.is_matched_by_path(want.item), are_equal)
        findings.problems += placement.problems

    def changed_files(self) -> Iterator[Gap]:
        """Yield the read-only maps whose files no longer have the noted contents."""
        for path, node in self.leaves.mapped:
            if not mapped.is_intact(node.info, self.plan.values[node.number]):
                yield Gap(path or node.path, _OTHER_FILE % node.info["file"])

    def close(self) -> None:
        """Let go of the live objects now. Left to the garbage collector, the plan would count as their holder."""
        for part in (self.plan, self.building, self.pairing, self.leaves, self.extras, self.objects, self):
            if part is not None:
                vars(part).clear()


class Restore:
    """A restore in three stages: making it checks the structure, `read` fills arrays, and `apply` does the rest.

    `source` must be open. Making it raises nothing for what does not fit: `check` does. `Tracker.plan` explains the
    options, apart from `is_inner`, which is for a restore that another one carries out.
    """

    def __init__(
        self,
        source: Source,
        state: Mapping[str, Any],
        baseline: Baseline,
        rules: Rules,
        edits: Edits | None = None,
        *,
        types: Iterable[type] = (),
        partial: bool = False,
        in_env: bool = False,
        is_own_run: bool = False,
        is_inner: bool = False,
    ) -> None:
        self._source, self._state, self._baseline, self._rules = source, state, baseline, rules
        self._partial, self._is_inner, self._edits = partial, is_inner, edits
        self._classes = Classes((*baseline.classes.values(), *types), loaded=True, imports=baseline.imports)
        self._loader_iterators: list[Any] = []
        self._passes: list[dict[str, dict[int, Leaf]]] = []
        self.overwritten: list[tuple[str, Any, Any]] = []  # the path, the script's and the saved value of edits
        self.changed: dict[str, tuple[Any, Any]] = {}
        self.other_texts: list[str] = []  # the paths at which the script's text takes the place of a withheld one
        self._names = sorted((name for name in state if name in source.items), key=lambda name: name == RANDOM_ITEM)
        with self._planning():
            self._census = None if partial or is_inner else baseline.census
            self._reached, self._is_shown = pairing_census.SavedCensus(source.graph), None
            marks = (home for item in source.items.values() for home in item.origins)
            if self._reached.entries or any(home.startswith(LABEL) for home in marks):
                self._is_shown = pairing_census.visible_in(source.graph)
            pairing = Pairing(Plan(source), baseline, self._classes, rules, self._is_shown)
            self._planners = _Planners(
                pairing, lambda inner, root: inner.as_part(), self._old_env, is_whole=not partial
            )
            self._planners.plan.placement.may_write_files = is_own_run
            self.findings = pairing.findings
            self._plan(At(Place.FIXED, in_env=in_env))
        placement = self._planners.plan.placement
        self.modules, self.stand_ins = self._planners.extras.modules(), self._planners.extras.stand_ins
        # The devices that tensors were saved from and are restored to, where those differ.
        pairs = {
            (want.spec.device or "cpu", want.offers[0].leaf.device) for want in placement.wants.values() if want.offers
        }
        self.moved = {pair for pair in pairs if pair[0] != pair[1]} | placement.arrivals.changes

    @contextmanager
    def _planning(self) -> Iterator[None]:
        try:
            yield
        except SavegameError:
            raise
        except Exception as error:  # a manifest can hold anything in an object's `info` or class name
            raise StateMismatchError(
                f"{self._source}: {', '.join(self._names)} is malformed, or does not fit the live objects: "
                f"{type(error).__name__}: {error}"
            ) from error

    def _plan(self, at: At) -> None:
        planners, graph = self._planners, self._source.graph
        pairing = planners.pairing
        for name in [name for name in self._names if pairing.skips(name)]:
            self._names.remove(name)
            pairing.twins.take(items.unwrap(self._state[name]))
            if name in graph.roots:
                pairing.leave_alone(graph.root(name), self._state[name])
        for name in reversed(self._names):
            pairing.twins.take(items.unwrap(self._state[name]), graph.roots[name])
        for name in self._names:
            pairing.pair(graph.root(name), self._state[name], name, at)
        pairing.run()
        if self._census is not None:
            pairing_census.offer_viewed(pairing, self._census, self._reached)
        planners.extras.plan(planners.leaves.tensors)
        planners.leaves.finish()
        for check in pairing.last_checks:
            check()
        self._compare()
        if not self.findings.problems:
            planners.settle()

    def _old_env(self, node: Node, env: Any, path: str) -> tuple[Findings, Callable[[], object]]:
        (state,) = load(self._source, [node.state], classes=self._classes, as_parts=True)
        old = old_envs.OldEnv(state, node.info["notes"], node.info["exact"])
        source = Source.of_part(old_envs.as_part(old, path, self._baseline.origins), path)
        source.open([path])
        inner = Restore(source, {path: env}, self._baseline, self._rules, is_inner=True)
        return inner.findings, inner.carry_out

    def _compare(self) -> None:
        """Find what does not fit but only shows in the items as a whole."""
        planners, saved, findings = self._planners, self._source.items, self.findings
        stepping = [
            one for one in planners.extras.owners if is_optimizer(one.value) and one.is_checked and not one.is_rebuilt
        ]
        names = ParameterNames(planners.extras.modules() if stepping else ())
        for owner in stepping:
            slots = names.differences(owner.value, self._source.graph[owner.node].info["parameters"], owner.path)
            findings.problems += (one for one in slots if not planners.pairing.skips(one[0]))
        for name in self._names:
            self._compare_shapes(name)
        for name in self._state:
            if name not in saved and not planners.pairing.keeps(name):
                findings.not_saved(name, "in `state`, but not saved")
        if self._baseline.has_shards:  # a whole tensor in a DTensor's place would only fail later, at its first use
            wants = (want for want in planners.plan.placement.wants.values() if not (want.offers or want.arrival))
            findings.problems += ((want.spec.name, _NO_DTENSOR) for want in wants if want.spec.shards is not None)
        for name in () if self._partial else saved:
            if name not in self._state and name != TRAINING_ITEM and not planners.pairing.skips(name):
                findings.problems.append((name, "saved, but not in `state`"))
        if TRAINING_ITEM in saved and not self._partial:
            findings.gaps += (gap for gap in saved[TRAINING_ITEM].gaps if not planners.pairing.skips(gap.path))
        for label in self._reached.labels() if self._census and self._rules.skip else ():
            if not any(matches(label, path) for path in findings.skipped):
                planners.pairing.skips(label)

    def _compare_shapes(self, name: str) -> None:
        """Report the arrays of an item whose shape the script has changed.

        An array that training never resized has its shape from the script, and must have it still.
        """
        shapes, specs, rules = self._baseline.shapes.get(name), self._source.items[name].arrays, self._rules
        if shapes is None:
            return
        known = {path for path, _ in self.findings.problems}
        for path, text in shapes.differences(specs):
            if not (path in known or rules.is_edited(path) or rules.skips(path) or rules.may_be_new(path)):
                self.findings.problems.append((path, text))
        for path in shapes.firsts.unsaved(specs):
            is_known = any(matches(path, other) for other in known)
            if not (is_known or rules.is_edited(path) or self._planners.pairing.keeps(path)):
                self.findings.not_saved(path)

    def check(self) -> None:
        """Raise unless the checkpoint fits the live objects, and its files are there."""
        if self.findings.problems:
            self.discard()
            raise mismatch.refusal(self._source, self.findings, partial=self._partial)
        plan = self._planners.plan
        self._passes = [plan.placement.targets()]
        for name, index, region in plan.shards.targets:
            self._add_target(name, index, region)
        on_host: dict[str, list[int]] = {}
        for want in (want for want in plan.placement.wants.values() if not want.is_read):
            if want.read_into is not None and want.read_into.device == "cpu" and want.read_into is not want.home:
                on_host.setdefault(want.item, []).append(want.index)
        for targets in self._passes:
            self._source.check(targets, on_host)
        plan.placement.boxes.check(self._source)
        with self._source.blamed(", ".join(self._names)):
            plan.read_columns()

    def discard(self) -> None:
        """Let go of the live objects, in place of `read` and `apply`."""
        self._passes, self._state = [], {}
        self._planners.close()

    def warn_of_idle_skips(self) -> None:
        for pattern in self._rules.skip:
            if not any(matches(path, pattern) for path in self.findings.skipped):
                log.warning("skip=%r names nothing in %s.", pattern, self._source)

    def _add_target(self, name: str, index: int, leaf: Leaf) -> None:
        """Plan to read a stored array into `leaf`. An array that is wanted in two places is read twice."""
        if index in self._passes[-1].get(name, ()):
            self._passes.append({})
        next(one for one in self._passes if index not in one.get(name, ())).setdefault(name, {})[index] = leaf

    def read(self) -> None:
        """Write to live arrays only, and only to those that a restore from an older checkpoint would write too.

        Simulators are replayed first, since their code may write to those arrays.
        """
        self._planners.plan.run_replays()
        for targets in self._passes:
            self._source.read(targets)
        self._planners.plan.placement.boxes.read(self._source)

    def apply(self) -> None:
        self._passes, self._state = [], {}
        kept = list(self._kept_hyperparameters())
        try:
            self._build()
            _put_hyperparameters(kept)
        except Exception as error:
            kind = type(error) if isinstance(error, SavegameError) else StateMismatchError
            raise kind(
                f"Restoring {self._source} failed part-way, so the live objects are now undefined. "
                f"{type(error).__name__}: {error}"
            ) from error
        finally:
            self._planners.close()
        if self._is_inner:
            return
        self._baseline.is_now = False
        for name, item in self._source.items.items():
            if name in self._baseline.shapes and not self._source.is_matched_by_path(name):
                self._baseline.shapes[name].restored(item.arrays)
        if self._edits is not None:
            left_alone = (*self.findings.skipped, *self.findings.new)
            self.overwritten, self.changed = self._baseline.settings.restored(self._edits, left_alone)
            _put_hyperparameters(one for one in kept if self._rules.skips(one.path))  # a schedule may have moved them

    def carry_out(self) -> None:
        self.check()
        self.read()
        self.apply()

    def _build(self) -> None:
        planners, roots = self._planners, self._source.graph.roots
        if self._census is not None and not self._baseline.is_now:
            self.findings.gaps += pairing_census.undo(self._census, self._reached, self._rules)
        with aftermath.arrays_guarded(planners.plan):
            building = planners.building = Building(planners.plan)
            for name in (name for name in self._names if name != RANDOM_ITEM):
                building.value(roots[name])
                building.take_turns()
            planners.extras.apply(planners.leaves.tensors)
            for wrapper, node in planners.plan.wrappers:
                wrapper.item = building.value(node)
            building.take_turns()
        self._close_gaps(planners, building)
        self._note_objects(planners.plan)
        if self._census is not None:
            self._restore_census(self._census, building)
        self.findings.gaps += aftermath.settle(self._loader_iterators)
        self.findings.gaps += planners.plan.finish_replays()
        if RANDOM_ITEM in self._names:  # it comes last, since the others may draw numbers
            building.value(roots[RANDOM_ITEM])
        self.findings.gaps += (*planners.plan.placement.gaps, *building.gaps, *building.sets.gaps(self._baseline.sets))
        self.findings.gaps += planners.changed_files()

    def _close_gaps(self, planners: _Planners, building: Building) -> None:
        gaps = self.findings.gaps
        gaps[:] = aftermath.without_derived(gaps, planners.leaves.unmade, self._source.graph, building)

    def _note_objects(self, plan: Plan) -> None:
        self._loader_iterators += aftermath.loader_iterators(plan)
        for twin in plan.remade:
            self._baseline.origins.remake(twin)

    def _restore_census(self, census: Census, building: Building) -> None:
        saved, rules, gaps = self._reached, self._rules, self.findings.gaps
        entries = [entry for entry in saved.entries if not rules.skips(entry.label) and not rules.keeps(entry.label)]
        if entries:
            assert self._is_shown is not None
            shared = building.restored(
                aftermath.shared_nodes(self._source.graph, saved, self._is_shown, self._planners.plan)
            )
            while failed := self._restore_entries(census, entries, shared):
                lost = (entry.label for entry in entries if failed.get(entry.label) and not entry.is_optional)
                gaps += (Gap(label, str(failed[label])) for label in lost)
                entries = [entry for entry in entries if entry.label not in failed]
        gaps += pairing_census.check_unchanged(census, saved, rules)
        pairing_census.note_loaders(census, saved)

    def _restore_entries(
        self, census: Census, entries: list[CensusEntry], shared: dict[int, Any]
    ) -> dict[str, str | None]:
        """Restore all of these, or else none and return those that stand in the way."""
        pairing = Pairing(Plan(self._source), self._baseline, self._classes, self._rules)
        planners = _Planners(pairing, lambda inner, root: inner.as_part(), self._old_env, is_whole=True)
        plan, places = planners.plan, pairing_census.Places(pairing, census, planners.leaves.lost)
        try:
            plan.placement.may_write_files = self._planners.plan.placement.may_write_files
            planners.extras.stand_ins = self.stand_ins
            pairing.preset(shared)
            for entry in entries:
                places.plan(entry)
            if places.failed:
                return places.failed
            planners.extras.plan(planners.leaves.tensors)
            planners.leaves.finish()
            planners.settle()
            if pairing.findings.problems:
                raise mismatch.refusal(self._source, pairing.findings)
            for want in (want for want in plan.placement.wants.values() if aftermath.is_in_place(plan, want)):
                want.is_read = True
            plan.run_replays()
            self._source.read(plan.placement.targets())
            plan.placement.boxes.read(self._source)
            planners.building = building = Building(plan)
            stand_ins = self.stand_ins
            places.apply(lambda gap: stand_ins.on_use(gap))
            planners.extras.apply(planners.leaves.tensors)
            building.take_turns()
            self._note_objects(plan)
            self.findings.add(pairing.findings)
            self._close_gaps(planners, building)
            self.findings.gaps += (*plan.placement.gaps, *building.gaps, *building.sets.gaps(self._baseline.sets))
            self.findings.gaps += (*planners.changed_files(), *plan.finish_replays())
            return {}
        finally:
            planners.close()

    def measure(self, capture: Capture) -> None:
        """Add a gap for whatever a capture of the live objects has otherwise than the checkpoint.

        Call it after `apply`.
        """
        census, found, rules = self._census, self.findings, self._rules
        names = [name for name in self._names if name != RANDOM_ITEM and not self._source.is_old(name)]
        if census is None or self.changed:  # an edit that holds may have moved a schedule
            return
        known = {*found.skipped, *found.new, *found.edited, *(gap.path for gap in found.gaps)}
        known.update(gap.path for item in self._source.items.values() for gap in item.gaps)

        def is_excused(path: str) -> bool:
            is_near = any(matches(path, other) or matches(other, path) for other in known)
            return is_near or rules.skips(path) or rules.is_edited(path)

        with self._source.blamed(", ".join(names)):
            found.gaps += Measure(self._source, capture, census.has_natives, is_excused).gaps(names)

    def _kept_hyperparameters(self) -> Iterator[_Hyperparameter]:
        """Yield those that stay the script's. A wrapper may restore the optimizer too, under another path."""
        for owner in self._planners.extras.owners if self._rules.skip or self._rules.kept else ():
            for number, group in enumerate(owner.value.param_groups if is_optimizer(owner.value) else ()):
                for key, value in group.items():
                    path = f"{owner.path}.param_groups.{number}.{key}"
                    if self._rules.keeps(path) or self._planners.pairing.skips(path):
                        yield _Hyperparameter(path, owner.value, number, key, value)


def _put_hyperparameters(kept: Iterable[_Hyperparameter]) -> None:
    for one in kept:
        one.optimizer.param_groups[one.group][one.key] = one.value
