"""Restores the first usable of some checkpoints into the live objects."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError, SavegameError, StateMismatchError
from savegame.format import names
from savegame.format.manifest import META_ITEM, RANDOM_ITEM, RESERVED_ITEMS
from savegame.loop.environment import describe_environment
from savegame.loop.report import ResumeReport
from savegame.run import Checkpoint, Run
from savegame.state.global_random import GlobalRandom
from savegame.state.loading import Restore
from savegame.store import marks

log = logging.getLogger("savegame")

# A checkpoint, or the path of one whose manifest cannot be read and the reason.
Candidate = Checkpoint | tuple[str, CorruptCheckpointError]


@dataclass(frozen=True)
class Request:
    state: Mapping[str, Any]
    types: tuple[type, ...] = ()
    skip: tuple[str, ...] = ()
    allow_new: tuple[str, ...] = ()
    healthy_only: bool = True


def patterns(value: Iterable[str] | str, name: str) -> tuple[str, ...]:
    found = (value,) if isinstance(value, str) else tuple(value)
    if not all(isinstance(pattern, str) for pattern in found):
        raise TypeError(f"{name} takes names or paths as strings, not {value!r}")
    return found


def newest_first(run: Run) -> list[Candidate]:
    listing = run._scan()
    numbered: list[tuple[int, Candidate]] = [(entry.head.commit, run._open(entry)) for entry in listing.entries]
    numbered += ((names.commit_in(path.name) or 0, (str(path), error)) for path, error in listing.unreadable.items())
    return [candidate for _, candidate in sorted(numbered, key=lambda pair: -pair[0])]


def restore_first(candidates: Sequence[Candidate], request: Request) -> ResumeReport:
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
            why = f"{path} is unhealthy: NaN or infinity in {', '.join(candidate._head.unhealthy[:3])}."
        else:
            generators = GlobalRandom()
            try:
                restore = _plan(candidate, request, generators)
                touched = True
                restore.read()
            except (CorruptCheckpointError, CheckpointNotFoundError) as error:
                path, why = str(candidate.path), str(error)
                errors.append(error)
            except StateMismatchError as error:
                if touched:
                    raise StateMismatchError(f"{error}{undefined}") from error
                raise
            else:
                restore.apply()
                return _report(candidate, restore, request, passed_over, generators)
        passed_over.append((path, why))
        if len(candidates) > 1:
            log.warning("Passing over a checkpoint. %s", why)
    first = next((error for error in errors if isinstance(error, CorruptCheckpointError)), None)
    message = "\n".join(["No usable checkpoint:", *(f"  {why}" for _, why in passed_over), *_remedies(errors)])
    raise CorruptCheckpointError(
        message + (undefined if touched else ""), item=first.item if first else None, file=first.file if first else None
    )


def _plan(checkpoint: Checkpoint, request: Request, generators: GlobalRandom) -> Restore:
    saved = {name: item for name, item in checkpoint._items.items() if name != META_ITEM}
    state = {**request.state, **({RANDOM_ITEM: generators} if RANDOM_ITEM in saved else {})}
    return Restore(
        checkpoint._folder, saved, state, types=request.types, skip=request.skip, allow_new=request.allow_new
    )


def _remedies(errors: list[SavegameError]) -> Iterator[str]:
    if not errors:
        yield "If NaN or infinity is normal for this model, pass check_health=False."
    lost = next((error.item for error in errors if isinstance(error, CorruptCheckpointError) and error.item), None)
    if lost:
        yield f'The item {lost!r} is lost. resume(skip=["{lost}"]) restores the rest and keeps its live value.'


def _report(
    checkpoint: Checkpoint,
    restore: Restore,
    request: Request,
    passed_over: list[tuple[str, str]],
    generators: GlobalRandom,
) -> ResumeReport:
    context, saved = restore.context, checkpoint._items
    restored = [name for name in request.state if name in saved and name not in context.skipped]
    inexact = [reason for name in restored for reason in saved[name].inexact] + generators.inexact
    if suspect := checkpoint._mark(marks.SUSPECT):
        inexact.append(f"suspect: a Ring's promise was later found broken for {suspect}, so some rows may be stale")
    if RANDOM_ITEM not in saved:
        inexact.append("the global generators were not saved")
    now = describe_environment()
    then = checkpoint._head.environment
    changed = {name: (then[name], now[name]) for name in now if name in then and then[name] != now[name]}
    moved = {(saved[claim.item].arrays[claim.index].device or "cpu", claim.leaf.device) for claim in context.claims}
    if moved := {pair for pair in moved if pair[0] != pair[1]}:
        changed["devices"] = ", ".join(sorted({a for a, _ in moved})), ", ".join(sorted({b for _, b in moved}))
    items = [name for name in restored if name not in RESERVED_ITEMS]
    skipped, new = list(dict.fromkeys(context.skipped)), list(dict.fromkeys(context.new))
    return ResumeReport(checkpoint, items, passed_over, context.overwritten, skipped, new, inexact, changed)
