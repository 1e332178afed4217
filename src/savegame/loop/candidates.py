"""Lists the candidates of a restore: the checkpoints that it may try, in the order in which it tries them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError
from savegame.format import names
from savegame.loop.peers import Peers
from savegame.run import Checkpoint, Run, open_entry, open_source, stored
from savegame.store import search

# A checkpoint, or the path of one whose manifest cannot be read and the reason.
Candidate = Checkpoint | tuple[str, CorruptCheckpointError]


def for_resume(run: Run, start_from: Any, peers: Peers) -> Sequence[Candidate]:
    """Return the run's own checkpoints, newest first, or while it has none those of `start_from`."""
    candidates = _agreed(peers, lambda: _newest_first(run))
    if not candidates and start_from is not None:
        candidates = _agreed(peers, lambda: _offered_by(open_source(start_from)))
        if not candidates:
            hint = search.runs_hint(getattr(open_source(start_from), "directory", None))
            raise CheckpointNotFoundError(f"start_from={start_from!r} holds no checkpoint.{hint}")
    return candidates


def for_rollback(run: Run, to: int | str, peers: Peers) -> Sequence[Candidate]:
    """Return the one checkpoint that `to` names, which is a step or "best"."""
    return _agreed(peers, lambda: [_named(run, to)])


def _newest_first(run: Run) -> list[Candidate]:
    listing = stored(run).scan()
    numbered: list[tuple[int, Candidate]] = [(entry.head.commit, open_entry(run, entry)) for entry in listing.entries]
    numbered += ((names.commit_in(path.name) or 0, (str(path), error)) for path, error in listing.unreadable.items())
    return [candidate for _, candidate in sorted(numbered, key=lambda pair: -pair[0])]


def _offered_by(source: Run | Checkpoint) -> list[Candidate]:
    return _newest_first(source) if isinstance(source, Run) else [source]


def _named(run: Run, which: int | str) -> Checkpoint:
    checkpoint = run.best if isinstance(which, str) else run.at(which)
    if checkpoint is None:
        raise CheckpointNotFoundError(
            f'{run.directory} has no checkpoint with a score. Give a step in place of "best".'
        )
    return checkpoint


def _agreed(peers: Peers, find: Callable[[], Sequence[Candidate]]) -> Sequence[Candidate]:
    """Return what rank 0 finds, in its order, so that no rank can be left with another checkpoint."""
    with peers.together("to list the run"):
        candidates = find()
    if peers.count == 1:
        return candidates
    ours = {stored(found).head.hash: found for found in candidates if isinstance(found, Checkpoint)}
    theirs = peers.from_first([_describe(candidate) for candidate in candidates], "to list the run")
    with peers.together("to list the run"):
        for path, digest, _ in theirs:
            if digest is not None and digest not in ours:
                raise CheckpointNotFoundError(
                    f"Rank 0 sees {path}, and rank {peers.rank} does not. Use a filesystem that all ranks share."
                )
    return [ours[digest] if digest else (path, CorruptCheckpointError(why)) for path, digest, why in theirs]


def _describe(candidate: Candidate) -> tuple[str, str | None, str]:
    """Return what the other ranks are told: the path, the manifest's hash if it is readable, and else the reason."""
    if isinstance(candidate, tuple):
        path, error = candidate
        return path, None, str(error)
    return str(candidate.path), stored(candidate).head.hash, ""
