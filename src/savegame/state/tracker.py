"""The owner of `state`, and the way into the engine for a run.

save:    Tracker.capture() -> items with their arrays -> snapshot -> store
resume:  store -> Source -> Tracker.plan() -> Restore.read() -> Restore.apply()

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A text's *home* is the path
at which the start had it (`state/start/texts.py`). *Extras* are what training has done to an object beyond its own
state (`state/capturing/extras.py`). A *facet* is one side of a live object, saved on its own (`state/kinds/base.py`). A
capture's *stops* are the objects that it did not go into (`state/census/entrances.py`).
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from savegame.format.manifest import TRAINING_ITEM, Gap
from savegame.format.paths import top_of
from savegame.saved.source import Source
from savegame.snapshot.sources import Encoded
from savegame.state.capturing.capture import Capture
from savegame.state.capturing.extras import ExtrasRecorder
from savegame.state.capturing.holders import Firsts
from savegame.state.capturing.plans import Plans
from savegame.state.census import entries, late
from savegame.state.census.entrances import Stops, Surrounded, Surroundings
from savegame.state.census.taking import Census
from savegame.state.findings import Rules
from savegame.state.kinds import processes
from savegame.state.kinds.base import Facet, Scope
from savegame.state.kinds.simulators.journal import Budget
from savegame.state.objects import generators, lookup
from savegame.state.objects.lineage import package
from savegame.state.restoring import pairing_census
from savegame.state.restoring.restore import Restore
from savegame.state.start import doubts, schedules, weights
from savegame.state.start.baseline import Baseline
from savegame.state.start.givens import Givens
from savegame.state.start.origins import Origins, StartSurvey
from savegame.state.start.shapes import Shapes
from savegame.state.start.texts import Texts

_MOST_SEEDS = 4  # of each item's generators, so many are asked for their seeds


class Taken(NamedTuple):
    """A capture, as a save needs it."""

    items: dict[str, Encoded]
    capture: Capture
    doubts: list[Gap]  # what a restart will lack, unless the script makes it


class LaterCall(NamedTuple):
    """A call of a framework's training function after the first. It goes on with the first one's baseline.

    A restart restores into what the script has set up before the first call. So what an earlier call has changed or
    made must stay training's, where a new baseline would take it for set-up.
    """

    baseline: Baseline
    number: int


class Tracker:
    """Captures and restores some items. Call `begin` when the loop starts.

    Args:
        state: The items by name. It is read anew at each call.
        among_ranks: Take this rank's shard of a DTensor, and find what each rank has for itself.
        in_env: Treat the items like the attributes of an env.
        is_alone: There is one item, which becomes a part of another capture. It holds its own extras.
        watches: Save what the census finds changed. That is for one tracker of a run in each process.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        among_ranks: bool = False,
        in_env: bool = False,
        is_alone: bool = False,
        watches: bool = False,
    ) -> None:
        self.state, self.baseline = state, Baseline()
        self._is_alone, self._watches, self._plans = is_alone, watches, Plans()
        self._among_ranks, self._scope = among_ranks, Scope(in_env=in_env, notes_files=True)
        self._saved_gaps: list[Gap] = []  # of the checkpoint that was last planned

    def allow_replay(self, seconds: float | None) -> None:
        """Record the calls of simulators, for as long as replaying them would take no longer than this."""
        budget = None if seconds is None else self._scope.budget or Budget()
        if budget is not None and seconds is not None:
            budget.seconds = seconds
        self._scope = self._scope._replace(budget=budget)

    def begin(self, *, is_trial: bool = False) -> dict[str, Encoded]:
        """Take the objects, as they are now, as the start. Returns each item's gaps, weights and JAX arrays.

        With `is_trial`, it is sure to be called again before any save, so no census is taken.
        """
        if isinstance(self.state, Surrounded) and self.state.later is not None:
            return self._begin_later(self.state.later, self.state.look_around())
        self.baseline = baseline = Baseline(
            class_names=set() if self._is_alone or is_trial else lookup.qualified_names()
        )
        survey, stops, found = self._survey(baseline)
        baseline.origins = origins = Origins(survey)
        if not is_trial:
            around = self.state.look_around() if isinstance(self.state, Surrounded) else None
            census = Census(stops, survey.holding.objects, origins.in_state(survey), around, watches=self._watches)
            del survey, stops, around
            processes.begin(census.objects[census.natives] if self._watches else ())
            origins.adopt(census.register, census.objects)
            census.give_to(origins)
            baseline.census, baseline.code.label_of, baseline.code.words = census, census.label_of, census.words
            self._note_texts(baseline, census)
        else:
            del survey, stops
        if self._watches and not self._is_alone:
            entries.open_runs.add(self)
        baseline.items_let_go()
        return found

    @late.put_off()
    def _begin_later(self, call: LaterCall, around: Surroundings) -> dict[str, Encoded]:
        """Take up an earlier baseline, and add to its census what the script has set up since."""
        self.baseline = baseline = call.baseline
        assert baseline.census is not None
        baseline.is_now = False
        baseline.origins.wake()
        baseline.prune()
        entries.open_runs.add(self)
        capture = self.look()
        baseline.add_code_between_calls(capture)
        parts = self._new_parts(capture, around.parts)
        in_items = {id(value) for rows in capture.walked.rows for value in rows.values}
        del capture  # it holds every object, and the census counts their holders
        for value in baseline.census.take_call(call.number, around, in_items, parts):
            baseline.origins.remake(value)  # a restart restores in its first call, before the script has made this
        capture = self.look(recorder=self._recorder(starts=False, with_entries=True))
        self._note_classes(capture)
        baseline.texts.add_later(capture)
        return _of_start(capture, self.state)

    def _new_parts(self, capture: Capture, parts: Mapping[str, Any]) -> dict[str, Any]:
        """Return by path those `parts` that the script has replaced, and the envs and modules in them."""
        origins = self.baseline.origins
        tops = {path for path, part in parts.items() if not origins.has(part)}
        new = {}
        for node, met in capture.contexts.objects.items() if tops else ():
            is_new = not (met.handler.builds or isinstance(met.handler, Facet) or origins.has(met.value))
            if is_new and top_of(path := capture.graph.path(node), tops):
                new[path] = met.value
        return new

    def _note_texts(self, baseline: Baseline, census: Census) -> None:
        """Add those that no item holds yet, and that training may put into one."""
        census.note_text = baseline.texts.add
        for home, text in census.watch.texts():
            baseline.texts.add(home, text)
        for first in (one for one in baseline.firsts.values() if package(one.cls) != "torch"):
            for name in (name for name, value in first.fixed.items() if type(value) is str):
                baseline.texts.add(f"{first.cls.__name__}.{name}", first.fixed[name])
        baseline.givens = Givens(census.own_packages)
        baseline.texts.add_givens(baseline.givens)

    def _survey(self, baseline: Baseline) -> tuple[StartSurvey, Stops, dict[str, Encoded]]:
        """Capture the start, and fill in the baseline from that.

        The capture holds every object, so it has to be gone before their holders are counted.
        """
        recorder = self._recorder(starts=True)
        capture = Capture(self.state, recorder, among_ranks=True, scope=self._scope._replace(starts=True))
        if self._among_ranks:
            capture.check_separate()
        source = capture.source()
        recorder.take_digests(capture.walked, source)
        self._note_classes(capture)
        baseline.texts = Texts(capture)
        found, graph = capture.contexts.objects, capture.graph
        baseline.shapes = {name: Shapes(item.arrays) for name, item in capture.items.items()}
        baseline.handled = {graph.path(node): type(met.value) for node, met in found.items()}
        envs = ((node, met.captured.info) for node, met in found.items() if met.handler.name == "env")
        baseline.layouts = {graph.path(node): info["layout"] for node, info in envs if info}
        drawing = ((item, *pair) for item, pairs in capture.generators.items() for pair in pairs[:_MOST_SEEDS])
        baseline.generators = [(item, path, generators.copy_of(generator)) for item, path, generator in drawing]
        sets = (rows.values for rows in capture.walked.rows if rows.table.type in ("set", "frozenset"))
        baseline.sets = {members for some in sets for members in map(hash, map(frozenset, some))}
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
        return StartSurvey(capture), Stops.of(capture), _of_start(capture, capture.items)

    def carry_on(self, source: Source) -> None:
        """Say that the objects had trained before `begin`, so that the run's first start is that of this checkpoint."""
        saved = source.items
        if isinstance(self.state, Surrounded) and self.state.later is not None:  # that is its baseline already
            assert self.baseline.census is not None
            self.baseline.census.is_between_calls = False
            self.baseline.texts.settle(source.open(saved))
            return
        if self.baseline.census is not None and TRAINING_ITEM in saved and not source.is_old(TRAINING_ITEM):
            pairing_census.carry_on(self.baseline.census, pairing_census.SavedCensus(source.open([TRAINING_ITEM])))
        self.baseline.texts.carry_on(source.open(saved))
        self.baseline.settings.carry_on(saved)
        for name in saved.keys() & self.baseline.shapes.keys():
            self.baseline.shapes[name].restored(saved[name].arrays)

    def forget(self) -> None:
        """Let go of the objects of the start."""
        self.baseline = Baseline()
        entries.open_runs.discard(self)

    def _recorder(self, *, starts: bool, with_entries: bool = False) -> ExtrasRecorder:
        item, baseline = next(iter(self.state)) if self._is_alone else TRAINING_ITEM, self.baseline
        census = baseline.census
        found = entries.Entries(census, self.state).literals if with_entries and census and census.watches else None
        return ExtrasRecorder(baseline.firsts, baseline.origins, item, starts=starts, census=census, entries=found)

    def _note_classes(self, capture: Capture) -> None:
        self.baseline.classes.update(capture.walked.notes.classes)

    def look(self, before: Mapping[str, Any] | None = None, recorder: ExtrasRecorder | None = None) -> Capture:
        """Capture the items, and some `before` them, without noting anything. By default the census is left out."""
        state, recorder = {**(before or {}), **self.state}, recorder or self._recorder(starts=False)
        code = self.baseline.code
        return Capture(state, recorder, code, among_ranks=self._among_ranks, scope=self._scope, plans=self._plans)

    @late.put_off()
    def rehearse(self) -> dict[str, Encoded]:
        """Return the arrays that a save would have now."""
        return self.look(recorder=self._recorder(starts=False, with_entries=True)).items

    @late.put_off()
    def capture(self, before: Mapping[str, Any] | None = None, *, all_gradients: bool = False) -> Taken:
        """Capture the items for a save. `all_gradients` adds those that the loop has been seen to discard.

        The graphs are left for the writer to encode, unless ranks have to compare them.
        """
        baseline = self.baseline
        let_go = baseline.items_let_go()
        baseline.prune()
        recorder = self._recorder(starts=False, with_entries=True)
        recorder.all_gradients = all_gradients or bool(baseline.census and baseline.census.reads_gradients)
        capture = self.look(before, recorder)
        weights.check(baseline, capture)
        found = doubts.note(baseline, capture, let_go)
        self._note_classes(capture)
        baseline.origins.mark(capture)
        baseline.label_classes(capture)
        baseline.note_code(capture)
        for name, item in capture.items.items():
            item.firsts = baseline.settings.firsts.get(name)
            (baseline.shapes.get(name) or Shapes([])).mark(item.arrays)
        baseline.is_now = False
        baseline.texts.withhold(capture)
        return Taken(capture.encode(later=not self._among_ranks), capture, found)

    def measure(self, restore: Restore) -> dict[str, Encoded]:
        """Compare the live objects with the checkpoint that was just restored. Returns their weights, by item."""
        capture = self.look()
        restore.measure(capture)
        self.baseline.note_code(capture)
        if (census := self.baseline.census) is not None and census.saved_call > census.call:
            gaps = restore.findings.gaps  # the script may yet make what they miss, unless the save itself had them
            census.postponed += (gap for gap in gaps if gap not in self._saved_gaps)
            gaps[:] = [gap for gap in gaps if gap in self._saved_gaps]
        return {
            name: Encoded(dict, [array for array in item.arrays if array.group.health])
            for name, item in capture.items.items()
        }

    def plan(
        self,
        source: Source,
        rules: Rules = Rules(),  # noqa: B008
        *,
        after: Mapping[str, Any] | None = None,
        types: Iterable[type] = (),
        partial: bool = False,
        is_own_run: bool = False,
        givens: Mapping[str, str] | None = None,
    ) -> Restore:
        """Plan to restore the items, and some `after` them. Nothing is touched until the result is told to.

        With `partial`, saved items may go without a live object, modules keep their mode, and no edit is looked for.
        `is_own_run` says that the files which the checkpoint's arrays mapped may be written. `givens` are those of its
        manifest.
        """
        baseline, state = self.baseline, {**self.state, **(after or {})}
        baseline.prune()
        wanted = [name for name in (*state, TRAINING_ITEM) if name in source.items and not rules.skips(name)]
        self._saved_gaps = [gap for name in wanted for gap in source.items[name].gaps]
        graph, since = source.open(wanted), baseline.since(givens or {})
        with source.blamed(", ".join(wanted)):
            saved = pairing_census.SavedCensus(graph)
        postponed: list[str] = []
        if baseline.census is not None and not partial:
            pairing_census.import_modules(baseline.census, saved)
            with source.blamed(", ".join(wanted)):
                postponed = list(pairing_census.of_later_calls(baseline.census, source))
                baseline.census.saved_call = int(saved.notes.get("call", 0))
            baseline.census.postponed = [Gap(path, pairing_census.OF_LATER_CALL) for path in postponed]
        with source.blamed(", ".join(wanted)):
            baseline.texts.settle(graph)
            resolved = baseline.texts.resolve(graph, since)
        edits = baseline.settings.compare(source, [] if partial else wanted, since)
        if edits.kept or edits.dropped or resolved.unknown or postponed:
            rules = replace(rules, kept=edits.kept.union(resolved.unknown, postponed), dropped=edits.dropped)
        restore = Restore(
            source,
            state,
            baseline,
            replace(rules, had=rules.had | edits.had),
            edits,
            types=types,
            partial=partial,
            in_env=self._scope.in_env,
            is_own_run=is_own_run,
        )
        restore.other_texts = [home for home in resolved.replaced if not rules.skips(home)]
        restore.findings.gaps += (gap for gap in resolved.gaps if not rules.skips(gap.path))
        return restore


def _of_start(capture: Capture, names: Iterable[str]) -> dict[str, Encoded]:
    """Return the gaps, the weights and the JAX arrays of these items."""
    items = {name: capture.items[name] for name in names}
    return {
        name: Encoded(dict, [array for array in item.arrays if array.group.health or array.leaf.immutable], item.gaps)
        for name, item in items.items()
    }


def look_once(state: Mapping[str, Any]) -> Capture:
    """Capture items as the start of a run would, for a look at what they hold."""
    recorder = ExtrasRecorder(Firsts(), Origins(), TRAINING_ITEM, starts=True)
    return Capture(state, recorder, among_ranks=True, scope=Scope(starts=True, notes_files=True, budget=Budget()))


def for_load(state: Mapping[str, Any], titles: Mapping[str, str] | None = None) -> dict[str, Encoded]:
    """Capture items that belong to no run, and that are only ever read into new objects."""
    return encoded_for_load(Capture(state, titles=titles))


def encoded_for_load(capture: Capture) -> dict[str, Encoded]:
    for item in capture.items.values():
        Shapes([]).mark(item.arrays)
    return capture.encode()
