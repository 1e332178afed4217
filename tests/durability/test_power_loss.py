"""A simulated power cut after every operation of a run's life."""

import errno
import itertools
import random
import shutil
from collections import Counter

import pytest

import savegame
from savegame.snapshot import planning
from savegame.store import durable, fs
from tests.durability.disk import SYNCS, Disk, Recorder, write_out
from tests.durability.workload import Workload, leftovers, resumed


class Killed(BaseException):
    pass


def live_a_run(seam, root):
    record = seam.hook = Recorder(root)
    fs.mkdir(root / "runs")  # as the user's script would, without a sync
    directory, options = root / "runs" / "pong", {"keep_last": 1, "keep_best": 1}

    def save(**extra):
        work.save_next(ckpt, **extra)
        latest = savegame.Run(directory).latest
        record.promise(commit=latest.commit)
        return latest

    work, ckpt = resumed(directory, **options)
    first = save()
    durable.write_file(first.path / "notes.txt", lambda: [b"the user's"])
    durable.sync_directory(first.path)
    record.promise(notes=True)
    second = save(hold=True)
    second.set_score(7)
    record.promise(best=7)
    save().pin()
    record.promise(pinned=3)
    save()

    # Killed just after hiding the old checkpoint, so the syncs that it owes fall to the next writer.
    def dying(name, perform, *arguments):
        if record.events[-1].name == "rename" and ".deleting-" in record.events[-1].paths[1][-1]:
            raise Killed
        return record(name, perform, *arguments)

    seam.hook = dying
    work.save_next(ckpt)
    with pytest.raises(Killed):
        ckpt.close()
    seam.hook = record
    assert leftovers(directory)
    work, ckpt = resumed(directory, **options)
    ckpt.rollback("best")
    record.promise(commit=6)
    ckpt.close()
    seam.hook = None
    return record.events


def observe_run(root):
    directory, facts = root / "runs" / "pong", {"commit": 0}
    facts["notes"] = [path.read_bytes() for path in root.rglob("notes.txt") if "/.d" not in str(path)] == [
        b"the user's"
    ]
    if directory.exists():
        Workload().check_run(directory)
        run = savegame.Run(directory)
        facts["best"] = run.best and run.best.score
        facts["pinned"] = next((one.step for one in run.checkpoints if one.pinned), None)
    _, ckpt = resumed(directory)
    ckpt.close()
    assert not leftovers(directory)
    if ckpt.resumed:
        assert ckpt.resumed.exact and not ckpt.resumed.passed_over
        facts["commit"] = ckpt.resumed.checkpoint.commit
    return facts


def save_over_and_over(seam, root, can_exchange=True):
    record = Recorder(root)

    def hook(name, perform, *arguments):
        if name == "exchange" and not can_exchange:
            raise OSError(errno.ENOSYS, "no exchange")
        return record(name, perform, *arguments)

    seam.hook = hook
    fs.mkdir(root / "models")
    for step in (1, 2, 3):
        savegame.save(root / "models" / "final", Workload().at(step), overwrite=True)
        record.promise(commit=step)
    seam.hook = None
    return record.events


def save_over_and_over_in_steps(seam, root):
    return save_over_and_over(seam, root, can_exchange=False)


def observe_single(root):
    path, step = root / "models" / "final", 0
    if path.exists() or path.with_name(".final.replaced").exists():
        values = savegame.load(path)
        Workload().check(values, step := values["progress"]["step"])
    savegame.save(path, {"next": 1}, overwrite=True)
    assert savegame.load(path) == {"next": 1}
    return {"commit": step}


class Judge:
    def __init__(self, observe, folder):
        self._observe, self._folder = observe, folder
        self.seen = {}
        self.outcomes = 0

    def _facts(self, image):
        """Outcomes that differ only inside the hidden files that recovery deletes are looked at once."""
        hidden = {path for path in image if any(mark in path for mark in ("/.writing-", "/.deleting-", "/.saving-"))}
        shown = (pair for pair in image.items() if pair[0] not in hidden and not pair[0].endswith(("lock", "changes")))
        key = (frozenset(shown), bool(hidden))
        if key not in self.seen:
            write_out(image, self._folder)
            try:
                self.seen[key] = self._observe(self._folder)
            except (AssertionError, savegame.SavegameError) as error:
                self.seen[key] = {"error": repr(error)}
            shutil.rmtree(self._folder)
        return self.seen[key]

    def violations(self, events, start=0, stop=None):
        disk, rng = Disk(), random.Random(0)
        for number, event in enumerate(events[:stop]):
            disk.play(event)
            for image in disk.outcomes(rng) if number >= start else ():
                self.outcomes += 1
                facts = self._facts(image)
                kept = (facts.get(k, 0) >= v if k == "commit" else facts.get(k) == v for k, v in disk.promised.items())
                if "error" in facts or not all(kept):
                    yield f"after operation {number}, {event.name} {event.paths}: {facts}, promised {disk.promised}"


# With each life, how many of its syncs can be left out unnoticed, and why. Leaving out any other must lose something.
SPARE_IN_A_RUN = {
    "sync_directory in make_directory": 1,  # these two sync the run's parent, and either is enough
    "sync_directory in sync_ancestors<reclaim": 3,  # and the second writer finds it done
    "sync_directory in reclaim": 1,  # the first writer has nothing to reclaim
    "fsync in replace_file": 1,  # the run's id is in every manifest too
    "sync_directory in replace_file": 1,
    "sync_directory in publish": 2,  # making `marks` or `extras` syncs the same folder just afterwards
    "sync_directory in make_directory<locked": 1,  # the next commit does, before there is a mark
    "fsync in replace_file<put": 1,  # a pin is an empty file
}
SPARE_IN_SAVES = {"sync_directory in sync_ancestors<save": 5}  # only a new folder needs it
# The model cannot order two renames to one name wrongly, and a real disk may.
SPARE_IN_STEPS = {**SPARE_IN_SAVES, "sync_directory in _replace_in_steps<_replace": 2}
LIVES = [
    (live_a_run, observe_run, SPARE_IN_A_RUN),
    (save_over_and_over, observe_single, SPARE_IN_SAVES),
    (save_over_and_over_in_steps, observe_single, SPARE_IN_STEPS),
]


@pytest.mark.parametrize(("live", "observe", "spare"), LIVES, ids=[life[0].__name__ for life in LIVES])
def test_no_power_cut_loses_anything_and_one_does_if_a_sync_is_left_out(seam, tmp_path, live, observe, spare):
    (tmp_path / "live").mkdir()
    events = live(seam, tmp_path / "live")
    judge = Judge(observe, tmp_path / "after")
    assert list(itertools.islice(judge.violations(events), 3)) == []
    print(f"{len(events)} operations, {judge.outcomes} outcomes, {len(judge.seen)} of them distinct")

    syncs = [number for number, event in enumerate(events) if event.name in SYNCS and event.site]
    unmissed = Counter()
    for number in syncs:
        without = events[:number] + events[number + 1 :]
        promises = [at for at in range(number, len(without)) if without[at].name == "promise"]
        stop = promises[0] + 1 if promises else len(without)
        # A loss most often shows at the next promise, so look there first.
        search = itertools.chain(judge.violations(without, stop - 1, stop), judge.violations(without, number, stop))
        if next(search, None) is None:
            unmissed[f"{events[number].name} in {events[number].site}"] += 1
    print(f"{len(syncs)} syncs, {len(syncs) - unmissed.total()} of them missed when left out")
    assert unmissed == spare


def test_no_power_cut_loses_parts_that_are_in_subfolders(seam, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "FILES_IN_ONE_FOLDER", 3)
    (root := tmp_path / "live").mkdir()
    record = seam.hook = Recorder(root)
    work, ckpt = resumed(root / "runs" / "pong", keep_last=1)
    with ckpt:
        for commit in (1, 2):
            work.save_next(ckpt)
            record.promise(commit=commit)
    seam.hook = None
    assert list(root.glob("runs/pong/step-*/replay/01/*"))
    assert list(itertools.islice(Judge(observe_run, tmp_path / "after").violations(record.events), 3)) == []
