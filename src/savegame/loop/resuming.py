"""Restores the first usable of some checkpoints into the live objects."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from savegame.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    SavegameError,
    StateMismatchError,
    raise_if_out_of_memory,
)
from savegame.format.manifest import FILES_ITEM, META_ITEM, RANDOM_ITEM, RESERVED_ITEMS, Gap, Item
from savegame.format.paths import matches
from savegame.loop import advice
from savegame.loop.candidates import Candidate
from savegame.loop.environment import describe_environment
from savegame.loop.experiment import Experiment
from savegame.loop.files.item import UserFiles
from savegame.loop.newcomer import Newcomer
from savegame.loop.peers import Peers
from savegame.loop.report import ResumeReport
from savegame.policy import spelling
from savegame.run import Checkpoint, stored
from savegame.saved.source import Source
from savegame.snapshot.sources import Encoded
from savegame.state.census.entrances import Surrounded
from savegame.state.findings import Rules
from savegame.state.global_random import GlobalRandom
from savegame.state.items import Ring, Wrapper
from savegame.state.kinds.modules import unsettled_buckets
from savegame.state.restoring import mismatch, normalisers
from savegame.state.restoring.restore import Restore
from savegame.state.tracker import Tracker
from savegame.store import marks, reader

log = logging.getLogger("savegame")

_MOST_SEARCHED = 3  # checkpoints that are read whole, to find all their damage


@dataclass(frozen=True)
class RestoreRequest:
    """What one call of `resume` or `rollback` asks for, and the live objects that it restores into."""

    tracker: Tracker
    directory: Path  # of the run
    files: UserFiles
    types: tuple[type, ...] = ()
    skip: tuple[str, ...] = ()
    allow_new: tuple[str, ...] = ()
    healthy_only: bool = True
    whole: tuple[str, ...] = ()  # patterns for the items that advice never takes apart
    method: str | None = "resume"  # that the user gives `skip` to

    @property
    def rules(self) -> Rules:
        return Rules(self.skip, self.allow_new)


def check_experiment(experiment: Experiment, candidates: Sequence[Candidate], request: RestoreRequest) -> None:
    """Raise if this start is another experiment than the one that the run holds.

    Another run's checkpoint is only a starting point, which any experiment may take.
    """
    newest = next((found for found in candidates if isinstance(found, Checkpoint)), None)
    if newest is not None and Path(newest.path).parent == request.directory:
        experiment.check(stored(newest).head, request.directory, Rules(request.skip, request.allow_new))


def restore_first(
    candidates: Sequence[Candidate], request: RestoreRequest, peers: Peers
) -> tuple[ResumeReport, dict[str, Encoded]]:
    """Restore the first candidate that is usable, and return the report and the restored weights.

    A checkpoint that one rank cannot use is passed over by all.
    """
    passed_over: list[tuple[str, str]] = []
    errors: list[SavegameError] = []
    touched = False
    undefined = "\nThe live objects were partly overwritten and are now undefined."
    for candidate in candidates:
        if isinstance(candidate, tuple):
            path, why = candidate[0], str(candidate[1])
            errors.append(candidate[1])
        elif request.healthy_only and not candidate.healthy:
            path = str(candidate.path)
            why = f"{path} is unhealthy: NaN or infinity in {', '.join(stored(candidate).head.unhealthy[:3])}."
        else:
            generators = GlobalRandom()
            try:
                with peers.together("to check the checkpoint"), _explained(candidate, request, peers):
                    saved, newcomer = _items_for(candidate, request, peers)
                    files = request.files.read(Source(stored(candidate).folder, saved), request.skip)
                    saved.pop(FILES_ITEM, None)
                    source = partial(Source, stored(candidate).folder, saved)
                    rules = replace(request.rules, maps=files.maps, logs=request.files.own_logs(files, candidate.path))
                    restore = _plan(candidate, source(), rules, request, generators, newcomer)
                    restore.warn_of_idle_skips()
                touched = True
                with peers.together("to read the checkpoint"), _explained(candidate, request, peers):
                    restore.read()
                with peers.together("to restore its objects"), _explained(candidate, request, peers):
                    restore.apply()
                    resized = _keep_normalisers(source(), request)
            except (CorruptCheckpointError, CheckpointNotFoundError) as error:
                path, why = str(candidate.path), str(error)
                errors.append(error)
            except StateMismatchError as error:
                if touched and "undefined" not in str(error):
                    raise StateMismatchError(f"{error}{undefined}") from error
                raise
            else:
                with peers.together("to check its objects"):
                    weights = request.tracker.measure(restore)
                    report = _report(candidate, saved, restore, request, passed_over, generators, peers)
                    report.changed |= resized
                    if newcomer:
                        newcomer.finish(report)
                    request.files.restored(files, report, request.tracker)
                report = _across_ranks(report, peers)
                request.tracker.baseline.told.update(gap.reason for gap in report.gaps)
                restore.stand_ins.on_use = report.gaps.append
                return report, weights
        passed_over.append((path, why))
        if len(candidates) > 1 and peers.rank == 0:
            log.warning("Passing over a checkpoint. %s", why)
    remedies = _remedies(candidates, request, peers)
    first = next((error for error in errors if isinstance(error, CorruptCheckpointError)), None)
    message = "\n".join(["No usable checkpoint:", *(f"  {why}" for _, why in passed_over), *remedies])
    raise CorruptCheckpointError(
        message + (undefined if touched else ""), item=first.item if first else None, file=first.file if first else None
    )


@contextmanager
def _explained(checkpoint: Checkpoint, request: RestoreRequest, peers: Peers) -> Iterator[None]:
    """Add a remedy to an error that blames some paths of the state. A lack of memory blames none."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error, f"The state in {checkpoint.path}")
        findings = mismatch.findings_of(error) if isinstance(error, StateMismatchError) else None
        if findings is None:
            raise
        remedy = advice.for_misfit(_refused(checkpoint, request, peers), findings)
        if remedy is None:
            raise
        text = f"{error}\n{remedy}" if "\n" in str(error) else f"{str(error).rstrip('.')}. {remedy}"
        raise StateMismatchError(text) from error.__cause__


def _refused(checkpoint: Checkpoint, request: RestoreRequest, peers: Peers) -> advice.Refused:
    """Describe a refused restore to `advice`, with a function that plans it again under other rules."""
    saved, newcomer = _items_for(checkpoint, request, peers)

    def rehearse(folder: reader.Folder, rules: Rules) -> None:
        request.files.check(Source(folder, saved), rules.skip)
        objects = {name: item for name, item in saved.items() if name != FILES_ITEM}
        _plan(checkpoint, Source(folder, objects), rules, request, GlobalRandom(), newcomer).discard()

    state = request.tracker.state
    whole = [
        name for name in state if _is_ring(state[name]) or any(matches(name, pattern) for pattern in request.whole)
    ]
    method = None if isinstance(state, Surrounded) else request.method
    return advice.Refused(stored(checkpoint).folder, saved, request.rules, rehearse, whole, method)


def _is_ring(item: Any) -> bool:
    return isinstance(item, Ring) or (isinstance(item, Wrapper) and _is_ring(item.item))


def _plan(
    checkpoint: Checkpoint,
    source: Source,
    rules: Rules,
    request: RestoreRequest,
    generators: GlobalRandom,
    newcomer: Newcomer | None,
) -> Restore:
    """Plan the restore and check its files. No live object changes."""
    skip = (pattern for pattern in rules.skip if pattern != FILES_ITEM)
    restore = request.tracker.plan(
        source,
        replace(rules, skip=(*skip, *(newcomer.fresh if newcomer else ()))),
        after={RANDOM_ITEM: generators} if RANDOM_ITEM in source.items else {},
        types=request.types,
        is_own_run=Path(checkpoint.path).parent == request.directory,
        givens=stored(checkpoint).head.givens,
    )
    try:
        restore.check()
    except (CorruptCheckpointError, CheckpointNotFoundError):
        restore.discard()
        raise
    return restore


def _keep_normalisers(source: Source, request: RestoreRequest) -> dict[str, tuple[Any, Any]]:
    """Give skipped vector envs their saved normalisers. Return `(then, now)` for each, by its path."""
    if not any(map(request.rules.skips, request.tracker.baseline.layouts)):
        return {}
    carried = normalisers.carry_over(source, request.tracker.look(), request.rules.skips)
    return {path: (then, now) for path, then, now in carried}


def _items_for(
    checkpoint: Checkpoint, request: RestoreRequest, peers: Peers
) -> tuple[dict[str, Item], Newcomer | None]:
    """Return the saved items that this rank restores, and its `Newcomer` if the checkpoint has no such rank."""
    contents, newcomer = stored(checkpoint).manifest, None
    if peers.rank >= max(1, len(contents.ranks)):
        newcomer = Newcomer(contents, request.tracker.state, peers.rank)
    saved = newcomer.saved if newcomer else contents.items_of(peers.rank)
    if peers.rank and "torch" in sys.modules and (cuda := sys.modules["torch"].cuda).is_initialized():
        saved = {name: _moved(item, f"cuda:{cuda.current_device()}") for name, item in saved.items()}
    return {name: item for name, item in saved.items() if name != META_ITEM}, newcomer


def _moved(item: Item, device: str) -> Item:
    """Return the item with its arrays assigned to this rank's GPU.

    Rank 0 wrote it from its own. Left at that, every rank would put a fresh optimizer's slots there.
    """
    devices = {spec.device for spec in item.arrays if spec.device}
    if len(devices) != 1 or not devices.pop().startswith("cuda"):
        return item
    return replace(item, arrays=[replace(spec, device=spec.device and device) for spec in item.arrays])


def _across_ranks(report: ResumeReport, peers: Peers) -> ResumeReport:
    """Add the other ranks' gaps to the report: a resume is exact only if it is on every rank."""
    saved = len(stored(report.checkpoint).manifest.ranks)
    if peers.count > 1:
        everyones = peers.from_all([astuple(gap) for gap in report.gaps], "to report on its resume")
        found = [dict.fromkeys(Gap(*fields) for fields in gaps) for gaps in everyones]
        report.gaps = [
            gap if all(gap in other for other in found) else replace(gap, rank=rank)
            for rank, gaps in enumerate(found)
            for gap in gaps
        ]
    report.gaps += (
        Gap("", "no longer here, so its own items are dropped", rank=rank) for rank in range(peers.count, saved)
    )
    return report


def _remedies(candidates: Sequence[Candidate], request: RestoreRequest, peers: Peers) -> Iterator[str]:
    """Yield a remedy for the least damaged of the newest checkpoints, and one for those that are unhealthy."""
    readable = [checkpoint for checkpoint in candidates if isinstance(checkpoint, Checkpoint)]
    tried = [checkpoint for checkpoint in readable if checkpoint.healthy or not request.healthy_only]
    found = []
    for checkpoint in tried[:_MOST_SEARCHED]:
        with suppress(SavegameError):
            contents = stored(checkpoint).manifest
            damaged = advice.damaged_files(stored(checkpoint).folder, (contents.items, *contents.ranks))
            found.append((damaged, checkpoint))
    found.sort(key=lambda pair: len({name for arrays in pair[0].values() for name in arrays}))
    for damaged, checkpoint in found:
        if remedy := damaged and advice.for_damage(_refused(checkpoint, request, peers), damaged):
            yield remedy
            break
    if len(tried) < len(readable):
        yield f"If NaN or infinity is normal for this model, pass {spelling.options(check_health=False)}."


def _report(
    checkpoint: Checkpoint,
    saved: Mapping[str, Item],
    restore: Restore,
    request: RestoreRequest,
    passed_over: list[tuple[str, str]],
    generators: GlobalRandom,
    peers: Peers,
) -> ResumeReport:
    """Build this rank's report of a restore that has succeeded."""
    found = restore.findings
    restored = [name for name in request.tracker.state if name in saved and name not in found.skipped]
    gaps = [gap for name in restored for gap in saved[name].gaps] + found.gaps + generators.gaps
    if peers.count > 2:
        gaps += unsettled_buckets(restore.modules)
    if suspect := stored(checkpoint).mark(marks.SUSPECT):
        gaps.append(
            Gap("", f"suspect: a change to {suspect} was later found to have been missed, so some rows may be stale")
        )
    if RANDOM_ITEM not in stored(checkpoint).items:
        gaps.append(Gap("", "the global generators were not saved"))
    now = {**describe_environment(), "ranks": peers.count}
    then = stored(checkpoint).head.environment
    changed = {name: (then[name], now[name]) for name in now if name in then and then[name] != now[name]}
    changed.update((path, ("as at the first start", "as the script has it now")) for path in found.edited)
    changed.update((path, ("another text", "the script's")) for path in restore.other_texts)
    if moved := restore.moved:
        saved_on, live_on = {device for device, _ in moved}, {device for _, device in moved}
        changed["devices"] = ", ".join(sorted(saved_on)), ", ".join(sorted(live_on))
    items = [name for name in restored if name not in RESERVED_ITEMS]
    skipped, new = list(dict.fromkeys(found.skipped)), list(dict.fromkeys(found.new))
    return ResumeReport(
        checkpoint, items, passed_over, restore.overwritten, skipped, new, gaps, changed | restore.changed
    )
