"""The owner of `state`, and the way into the engine for a run.

save:    Tracker.capture() -> items with their arrays -> snapshot -> store
resume:  store -> Source -> Tracker.plan() -> Restore.read() -> Restore.apply()
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from savegame.format.manifest import TRAINING_ITEM, Gap, Item
from savegame.saved.source import Source
from savegame.snapshot.sources import Encoded
from savegame.state.capturing.capture import Capture
from savegame.state.capturing.extras import Recorder
from savegame.state.capturing.holders import Firsts
from savegame.state.findings import Rules
from savegame.state.kinds.base import Scope
from savegame.state.objects import generators, lookup
from savegame.state.restoring.restore import Restore
from savegame.state.start import doubts, schedules
from savegame.state.start.baseline import Baseline
from savegame.state.start.origins import Origins, Survey
from savegame.state.start.shapes import Shapes

_MOST_SEEDS = 4  # of each item's generators, so many are asked for their seeds


class Taken(NamedTuple):
    """A capture, as a save needs it."""

    items: dict[str, Encoded]
    capture: Capture
    doubts: list[Gap]  # what a restart will lack, unless the script makes it


class Tracker:
    """Captures and restores some items. Call `begin` when the loop starts.

    Args:
        state: The items by name. It is read anew at each call.
        among_ranks: Take this rank's shard of a DTensor, and find what each rank has for itself.
        in_env: Treat the items like the attributes of an env.
        is_alone: There is one item, which becomes a part of another capture. It holds its own extras.
    """

    def __init__(
        self, state: Mapping[str, Any], *, among_ranks: bool = False, in_env: bool = False, is_alone: bool = False
    ) -> None:
        self.state, self.baseline = state, Baseline()
        self._is_alone = is_alone
        self._among_ranks, self._scope = among_ranks, Scope(in_env=in_env, notes_files=True)

    def begin(self) -> dict[str, Encoded]:
        """Take the objects, as they are now, as the start. Returns each item's gaps, weights and JAX arrays."""
        self.baseline = baseline = Baseline(class_names=set() if self._is_alone else lookup.qualified_names())
        survey, found = self._survey(baseline)
        baseline.origins = Origins(survey)
        del survey
        baseline.items_let_go()
        return found

    def _survey(self, baseline: Baseline) -> tuple[Survey, dict[str, Encoded]]:
        """The capture holds every object, so it has to be gone before their holders are counted."""
        recorder = self._recorder(starts=True)
        capture = Capture(self.state, recorder, among_ranks=True, scope=self._scope._replace(starts=True))
        if self._among_ranks:
            capture.check_separate()
        source = capture.source()
        recorder.take_digests(capture.walked, source)
        self._note_classes(capture)
        found, graph = capture.contexts.objects, capture.graph
        baseline.shapes = {name: Shapes(item.arrays) for name, item in capture.items.items()}
        baseline.handled = {graph.path(node): type(met.value) for node, met in found.items()}
        envs = ((node, met.captured.info) for node, met in found.items() if met.handler.name == "env")
        baseline.layouts = {graph.path(node): info["layout"] for node, info in envs if info}
        drawing = ((item, *pair) for item, pairs in capture.generators.items() for pair in pairs[:_MOST_SEEDS])
        baseline.generators = [(item, path, generators.copy_of(generator)) for item, path, generator in drawing]
        baseline.has_shards = bool(capture.shards)
        baseline.told = {gap.reason for item in capture.items.values() for gap in item.gaps}
        for path, name, value in (*capture.code, *doubts.code_beside_states(capture)):
            baseline.code.add(path, name, value)
        saved = {id(optimizer): path for path, optimizer in capture.optimizers}
        moving = ((graph.path(node), schedules.scheduler_in(met.value)) for node, met in found.items())
        planned = [schedules.Schedule(path, scheduler, saved) for path, scheduler in moving if scheduler is not None]
        baseline.settings.survey(source, [] if self._is_alone else list(self.state), baseline.classes, planned)
        plain = (capture.walked.value(node) for node in graph.roots.values() if graph[node].type in ("record", "dict"))
        baseline.settings.watch([*(optimizer for _, optimizer in capture.optimizers), *plain])
        kept = {
            name: Encoded(
                dict, [array for array in item.arrays if array.group.health or array.leaf.immutable], item.gaps
            )
            for name, item in capture.items.items()
        }
        return Survey(capture), kept

    def carry_on(self, saved: Mapping[str, Item]) -> None:
        """Say that the objects had trained before `begin`, so that the run's first start is that of this checkpoint."""
        self.baseline.settings.carry_on(saved)
        for name in saved.keys() & self.baseline.shapes.keys():
            self.baseline.shapes[name].restored(saved[name].arrays)

    def forget(self) -> None:
        """Let go of the objects of the start."""
        self.baseline = Baseline()

    def _recorder(self, *, starts: bool) -> Recorder:
        item = next(iter(self.state)) if self._is_alone else TRAINING_ITEM
        return Recorder(self.baseline.firsts, self.baseline.origins, item, starts=starts)

    def _note_classes(self, capture: Capture) -> None:
        self.baseline.classes.update(capture.walked.notes.classes)
        arrays = (array for item in capture.items.values() for array in item.arrays)
        self.baseline.has_weights = bool(capture.modules or capture.optimizers) or any(a.group.health for a in arrays)

    def look(self, before: Mapping[str, Any] | None = None) -> Capture:
        """Capture the items, and some `before` them, without noting anything."""
        state, recorder = {**(before or {}), **self.state}, self._recorder(starts=False)
        return Capture(state, recorder, self.baseline.code, among_ranks=self._among_ranks, scope=self._scope)

    def capture(self, before: Mapping[str, Any] | None = None) -> Taken:
        """Capture the items for a save."""
        baseline = self.baseline
        let_go = baseline.items_let_go()
        baseline.prune()
        capture = self.look(before)
        found = doubts.note(baseline, capture, let_go)
        self._note_classes(capture)
        baseline.origins.mark(capture)
        for name, item in capture.items.items():
            item.firsts = baseline.settings.firsts.get(name)
            (baseline.shapes.get(name) or Shapes([])).mark(item.arrays)
        baseline.is_now = False
        return Taken(capture.encode(), capture, found)

    def plan(
        self,
        source: Source,
        rules: Rules = Rules(),  # noqa: B008
        *,
        after: Mapping[str, Any] | None = None,
        types: Iterable[type] = (),
        partial: bool = False,
        is_own_run: bool = False,
    ) -> Restore:
        """Plan to restore the items, and some `after` them. Nothing is touched until the result is told to.

        With `partial`, saved items may go without a live object, modules keep their mode, and no edit is looked for.
        `is_own_run` says that the files which the checkpoint's arrays mapped may be written.
        """
        baseline, state = self.baseline, {**self.state, **(after or {})}
        baseline.prune()
        wanted = [name for name in (*state, TRAINING_ITEM) if name in source.items and not rules.skips(name)]
        source.open(wanted)
        edits = baseline.settings.compare(source, [] if partial else wanted)
        if edits.kept or edits.dropped:
            rules = replace(rules, kept=edits.kept, dropped=edits.dropped)
        return Restore(
            source,
            state,
            baseline,
            rules,
            edits,
            types=types,
            partial=partial,
            in_env=self._scope.in_env,
            is_own_run=is_own_run,
        )


def look_once(state: Mapping[str, Any]) -> Capture:
    """Capture items as the start of a run would, for a look at what they hold."""
    recorder = Recorder(Firsts(), Origins(), TRAINING_ITEM, starts=True)
    return Capture(state, recorder, among_ranks=True, scope=Scope(starts=True, notes_files=True))


def for_load(state: Mapping[str, Any], titles: Mapping[str, str] | None = None) -> dict[str, Encoded]:
    """Capture items that belong to no run, and that are only ever read into new objects."""
    return encoded_for_load(Capture(state, titles=titles))


def encoded_for_load(capture: Capture) -> dict[str, Encoded]:
    for item in capture.items.values():
        Shapes([]).mark(item.arrays)
    return capture.encode()
