"""The path of a save across ranks.

Each rank writes its files into a hidden folder of its own, makes them durable, and reports to rank 0. Rank 0 moves
them all into its draft, and commits it as one process would. A rank that is late can so never touch a checkpoint.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from savegame.arrays.jax_arrays import DeviceLeaf
from savegame.errors import SaveFailedError
from savegame.format import names
from savegame.format.manifest import Item, Manifest
from savegame.loop.peers import DirectoryLostError, Peers, RanksDisagreeError
from savegame.loop.pipeline import Pipeline, PipelineOptions, Save
from savegame.loop.ranks import alike, parts, spanning
from savegame.loop.ranks.channel import Channel, RankLostError
from savegame.loop.ranks.parts import RankPart, Share
from savegame.loop.ranks.spanning import Spanning, shards_item
from savegame.run import Checkpoint, stored
from savegame.snapshot.sources import Encoded
from savegame.snapshot.taking import Snapshot
from savegame.snapshot.writer import Writer, failure
from savegame.state import health
from savegame.store import durable, parallel
from savegame.store.draft import Draft

_FAILURES = {kind.__name__: kind for kind in (SaveFailedError, RanksDisagreeError, DirectoryLostError)}


@dataclass
class _Job:
    contents: Manifest
    part: RankPart
    share: Share | None = None
    spanning: Spanning | None = None
    shards: dict[str, Any] = field(default_factory=dict)  # what `spanning` reports
    begun: list[tuple[Writer, Snapshot, Draft]] = field(default_factory=list)  # the rank's folder, then the top


def mean(scores: Sequence[float]) -> float | None:
    if len(set(scores)) < 2:
        return scores[0] if scores else None  # with no rounding
    return math.fsum(score / len(scores) for score in scores)


class RankPipeline(Pipeline):
    """On rank 0 it owns the run directory, as its base does. On the others it only writes their parts."""

    def __init__(self, options: PipelineOptions, peers: Peers, channel: Channel) -> None:
        super().__init__(options, peers)
        self._channel = channel
        self._pace = parallel.Pace()  # of the calls that rank 0 makes for each rank
        self._prefix = f"rank-{peers.rank}/"
        self._alerts: list[tuple[str, str]] = []  # for rank 0's listeners
        self._own_writer = Writer(self._staging, self._prefix, lambda text: self._alerts.append(("damage", text)))

    def _adopt(self, checkpoint: Checkpoint | None, whole: list[str]) -> None:
        base, rank, top, own = None, self._peers.rank, dict[str, Item](), dict[str, Item]()
        if checkpoint is not None:
            base, contents = Path(checkpoint.path), stored(checkpoint).manifest
            for name, item in contents.items.items():
                if any(spec.shards is not None and spec.kind != "jax" for spec in item.arrays):
                    own[name] = _written_under(self._prefix, item)
                elif rank == 0:
                    top[name] = item
            own.update(contents.ranks[rank] if rank < len(contents.ranks) else {})
            for name, item in contents.items_of(0).items():
                if boxes := [spec for spec in item.arrays if spec.shards and spec.kind == "jax"]:
                    own[shards_item(name)] = _written_under(self._prefix, replace(item, arrays=boxes))
            whole = [*whole, *map(shards_item, whole)]
        for writer, items in (self._writer, top), (self._own_writer, own):
            writer.adopt(base, {name: item for name, item in items.items() if name in whole})

    def _always_nonfinite(self, checkpoint: Checkpoint, encoded: Mapping[str, Encoded], whole: list[str]) -> set[str]:
        return health.nonfinite(encoded)  # the manifest speaks of other ranks' shards too

    def _folder(self, commit: int, rank: int) -> Path:
        return self.directory / f".writing-{self._channel.session}-{commit}-{rank}"

    def submit(self, save: Save, started: float) -> None:
        """Begin a save.

        This raises nothing of its own: a failure on one rank must reach all of them, at the same call.
        """
        job = _Job(self._next_manifest(save), RankPart(save.step, save.score))
        try:
            self._keep_directory()
        except SaveFailedError as error:
            job.part.error = str(error)
        else:
            self._begin(job, save)
        job.part.stall_seconds = time.monotonic() - started
        self._background.submit(partial(self._lead if self._peers.is_leader else self._follow, job))

    def _begin(self, job: _Job, save: Save) -> None:
        commit, rank, encoded = job.contents.commit, self._peers.rank, dict[str, Encoded]()
        try:
            encoded, found, _ = self._capture(save if self._peers.is_leader else replace(save, meta=None))
            spans = job.spanning = Spanning(encoded, found)
            share = job.share = Share(spans.rest, found, rank)
            writes = [(self._own_writer, spans.shards | share.own)]
            if self._peers.is_leader:
                writes.append((self._writer, share.top))
            spans.hash_live()
            # A snapshot lets go of JAX's arrays on devices, so it is too late to hash those afterwards.
            hashes_first = any(type(one.leaf) is DeviceLeaf for item in share.top.values() for one in item.arrays)
            if hashes_first:
                share.hash_live(())
            for writer, items in writes:
                begun = writer.begin(items, self._folder(commit, rank), commit, audit_all=save.audit_all or save.final)
                job.begun.append((writer, *begun))
            if not hashes_first:
                share.hash_live(plan for _, plan, _ in job.begun)
        except Exception as error:
            self._note(job, error, encoded, fatal=not isinstance(error, OSError))
        except BaseException:
            self._abandon(job)
            raise

    def _note(self, job: _Job, error: BaseException, encoded: Mapping[str, Encoded], *, fatal: bool = False) -> None:
        action = f"Saving step {job.part.step} to {self.directory} on rank {self._peers.rank}"
        job.part = RankPart(job.part.step, error=str(failure(error, action, self.directory, encoded)), fatal=fatal)

    def _write(self, job: _Job, borrowing: alike.Borrowing | None = None) -> dict[str, Item]:
        """Make this rank's files durable and fill in its part. Returns the items at the top."""
        share, spans, part, top = job.share, job.spanning, job.part, dict[str, Item]()
        if share is None or spans is None or part.error:
            return top
        encoded = {**spans.shards, **share.own, **share.top}
        try:
            part.prints, part.indexes = share.prints(), share.indexes
            for writer, plan, draft in job.begun:
                (part.written if writer is self._own_writer else top).update(writer.write(plan, draft, borrowing))
                draft.sync()
                part.bytes_written += draft.bytes_written
            if self._health:
                found = list(map(spans.array_name, health.nonfinite_in(part.written | top)))
                roles = {spans.array_name(name): role for name, role in health.health_roles(encoded).items()}
                part.unhealthy = self._health.judge(roles, found)
            job.shards = spans.report(part.written)
            spans.put_back(part.written)
            spans.put_back(top)
        except BaseException as error:
            self._note(job, error, encoded)
        job.part.missed = {name: found for _, plan, _ in job.begun for name, found in plan.missed.items()}
        job.part.alerts, self._alerts[:] = list(self._alerts), []
        return top

    def _follow(self, job: _Job) -> None:
        channel, contents = self._channel, job.contents
        try:
            borrowing = alike.Borrowing(channel, contents.commit, self._folder(contents.commit, 0))
            self._write(job, borrowing)
            channel.send(0, f"part/{contents.commit}", [vars(job.part), job.shards])
            borrowing.rank_0s_files()
            (outcome,) = channel.receive(f"outcome/{contents.commit}", [0], f"to commit step {contents.step}")
        except RankLostError as error:
            # Rank 0 may yet take these files, so they stay until it or the next writer reclaims them.
            self._abandon(job, keep_files=0 not in channel.gone)
            self._fail(error, contents.step, {})
            return
        if outcome:
            self._abandon(job)
            kind, message = outcome
            self._report(_FAILURES[kind](message))
            return
        self._accept(job, self.directory / names.folder_name(contents.step, contents.commit))
        self.empty, self.committed_step = False, contents.step

    def _lead(self, job: _Job) -> None:
        channel, commit = self._channel, job.contents.commit
        failed: SaveFailedError | None = SaveFailedError(f"Saving step {job.part.step} failed on rank 0.")
        try:
            with channel.working():
                failed = self._commit(job)
        finally:
            channel.send_all(f"outcome/{commit}", failed and [type(failed).__name__, str(failed)])
        if failed:
            self._report(failed)

    def _commit(self, job: _Job) -> SaveFailedError | None:
        """Write rank 0's part, gather the others' and publish the checkpoint. Return what went wrong, if anything."""
        channel, contents, started = self._channel, job.contents, time.perf_counter()
        try:
            own = job.begun[0][1] if job.begun and not job.part.error else None
            with alike.lending(channel, contents.commit, own):
                top = self._write(job)
            action = f"to write its part of step {contents.step}"
            others = channel.receive(f"part/{contents.commit}", channel.others, action, pings=False)
            found = [job.part, *(RankPart(**fields) for fields, _ in others)]
            shards = [job.shards, *(its for _, its in others)]
            for kind, text in (alert for part in found for alert in part.alerts):
                self.listeners.alert(kind, text)
            missed = sorted(((name, tuple(how)) for part in found for name, how in part.missed.items()), reverse=True)
            self._report_missed(dict[str, Any](missed))  # of the ranks' last clean commits, the earliest
            failed = next((self._failure_in(part, job) for part in found if part.error), None)
            entry = None if failed else self._publish(contents, *self._gather(job, top, found, shards), started)
        except BaseException as error:
            failed, entry = self._failure_of(error, contents.step, {}), None
            if isinstance(error, RanksDisagreeError):
                failed = RanksDisagreeError(str(failed))
        if entry is None:
            self._abandon(job)
        self._pace.run(partial(self._remove_folder, contents.commit), range(self._peers.count))
        if entry is not None:
            self._accept(job, entry.path)
            self._committed(entry)
        return failed

    def _failure_in(self, part: RankPart, job: _Job) -> SaveFailedError:
        if part.fatal:
            return RanksDisagreeError(part.error)
        if job.begun and self.has_lost_directory():
            return self._failure_of(SaveFailedError(part.error), part.step, {})
        return SaveFailedError(part.error)

    def _gather(
        self, job: _Job, top: dict[str, Item], found: list[RankPart], shards: list[Any]
    ) -> tuple[Draft, int, float]:
        """Complete the manifest and the draft. Returns that, the bytes written and the longest stall."""
        assert job.share
        contents, draft = job.contents, job.begun[0][2]
        parts.compare(found)
        sharded, contents.ranks = job.share.merge(found)
        both = top | sharded
        contents.items = {name: both[name] for name in (*job.part.prints, *both) if name in both}
        spanning.join(contents, shards)
        contents.score = mean([part.score for part in found if part.score is not None])
        contents.hold = contents.hold and contents.score is None
        contents.unhealthy = list(dict.fromkeys(name for part in found for name in part.unhealthy))
        self._pace.run(partial(self._move_in, contents.commit, draft), self._channel.others)
        return draft, sum(part.bytes_written for part in found), max(part.stall_seconds for part in found)

    def _move_in(self, commit: int, draft: Draft, rank: int) -> None:
        source = self._folder(commit, rank) / f"rank-{rank}"
        durable.rename(source, draft.path / source.name)
        durable.sync_directory(source.parent)  # or a power cut could leave them where leftovers are deleted

    def _remove_folder(self, commit: int, rank: int) -> None:
        with suppress(OSError):
            durable.remove_tree(self._folder(commit, rank))

    def _accept(self, job: _Job, path: Path) -> None:
        for writer, plan, _ in job.begun:
            writer.committed(plan, path)

    def _abandon(self, job: _Job, *, keep_files: bool = False) -> None:
        for writer, _, draft in job.begun:
            writer.abandon(Draft(durable.hidden_sibling(draft.path, "writing")) if keep_files else draft)


def _written_under(prefix: str, item: Item) -> Item:
    """Return what one rank wrote of a sharded item."""

    def is_ours(number: int | None) -> bool:
        return number is None or item.files[number].path.startswith(prefix)

    pieces = [piece for spec in item.arrays for piece in spec.pieces]
    ours = [piece for piece in pieces if all(map(is_ours, piece.parts or [piece.file]))]
    # A shard that is all zero has no file to tell whose it is.
    return replace(item, arrays=[piece for piece in ours if piece.parts is None or set(piece.parts) != {None}])
