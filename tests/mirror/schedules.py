"""Several writers on one mirror, under a seeded schedule that decides the fate of each of their requests.

`python -m tests.mirror.schedules FIRST LAST` runs a range of seeds on a folder.
"""

import collections
import logging
import random
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np

import savegame
from savegame.listeners.mirror import download
from savegame.listeners.mirror.ownership import NotOursError, Ownership
from savegame.listeners.mirror.upload import Uploader
from savegame.loop.events import Hooks, hooks_of
from savegame.run import stored
from savegame.store import parallel
from savegame.store.bucket import Bucket
from savegame.store.remote import Remote

CHANGES = ("put", "create", "delete", "rename")


class Killed(BaseException):
    pass


def values(writer, step):
    """Few enough that the writers share files, and that deleted ones return."""
    choices = random.Random(f"{writer} {step}")
    return {name: np.full(4, choices.randrange(3)) for name in "ab"}


class Writer:
    """The mirror's own parts, but on one thread, which runs only when the schedule lets it."""

    def __init__(self, schedule, number, commits):
        self.schedule, self.number, self.commits = schedule, number, commits
        self.directory = schedule.folder / f"machine-{number}"
        self.bucket, self.owner = Bucket(schedule.url), Ownership()
        self.send, self.bucket._connection.call = self.bucket._connection.call, self.request
        self.turn, self.next_request = threading.Semaphore(0), None
        self.outcome, self.mirrored, self.asleep_until = None, None, 0
        self.thread = threading.Thread(target=self.live, daemon=True)

    def request(self, method, *arguments):
        if method == "delete" and len(arguments[0]) > 1:
            return [self.request(method, [key]) for key in arguments[0]]
        if method == "put":
            arguments = (arguments[0], list(arguments[1]), arguments[2])
        if self.outcome:
            raise Killed
        self.next_request = method
        self.schedule.turn.release()
        self.turn.acquire()
        return self.schedule.decide(self, method, lambda: self.send(method, *arguments))

    def live(self):
        self.turn.acquire()
        try:
            self.train()
            self.outcome = "finished"
        except NotOursError:
            self.outcome = "stopped"
        except Killed:
            pass
        except BaseException as error:
            self.outcome = error
        self.schedule.turn.release()

    def fetch(self, directory):
        while True:
            with suppress(savegame.MirrorError):
                return download.catch_up(self.bucket, directory, self.owner, self.complain, 1)

    def complain(self, kind, message):
        raise AssertionError(message)

    def closed(self):
        """Makes it a listener."""

    def train(self):
        state = values(0, 0)
        with savegame.Checkpointer(self.directory, state, keep_last=1, listeners=[self]) as ckpt:
            start = ckpt.resume()
            if ckpt.resumed:
                assert not ckpt.resumed.passed_over
                assert str(state) == str(values(ckpt.resumed.checkpoint.meta["writer"], start))
            uploader = Uploader(self.directory, Remote(self.bucket), self.owner, self.complain)
            for step in range(start + 1, start + 1 + self.commits):
                for name, array in values(self.number, step).items():
                    state[name][:] = array
                ckpt.save(step, meta={"writer": self.number}, score=1 if self.number == 0 and step == 1 else None)
                ckpt.wait()
                while not self.attempt(uploader.step):
                    pass
                self.mirrored = step
                self.attempt(uploader.sweep)
        self.attempt(lambda: self.owner.give_back(Remote(self.bucket)))

    def attempt(self, work):
        try:
            return work()
        except NotOursError:
            raise
        except savegame.MirrorError:
            return False


hooks_of.register(Writer, lambda writer: Hooks(fetch=writer.fetch))


class Schedule:
    def __init__(self, seed, url, folder):
        self.random, self.url, self.folder = random.Random(seed), url, folder
        self.turn, self.now, self.late = threading.Semaphore(0), 0, []
        self.events, self.faults = collections.Counter(), False
        self.run, self.writers, self.newest = savegame.Run(url), [], 0

    def decide(self, writer, method, send):
        """On the writer's thread."""
        fate = self.random.random() if self.faults else 1
        if fate < 0.003:
            writer.outcome = "killed"
            raise Killed
        if fate < 0.01:
            raise savegame.MirrorError("refused")
        if method in CHANGES and fate < (0.3 if method == "delete" else 0.05):  # it times out, and arrives after all
            self.late.append((self.now + self.random.randrange(150), send))
            self.events["late"] += 1
            raise savegame.MirrorError("timed out")
        answer = send()
        if method in CHANGES and self.faults:
            self.check()
            if fate > 0.96:
                raise savegame.MirrorError("the answer was lost")
        return answer

    def check(self):
        """The best and the newest checkpoint are there and whole, and the newest never goes back."""
        best, *others = self.run.checkpoints
        assert (best.step, best.score, len(others)) == (1, 1, 1)
        assert others[0].step >= max(self.newest, *(writer.mirrored or 0 for writer in self.writers))
        self.newest = others[0].step
        best.verify(), others[0].verify()
        self.events["checks"] += 1

    def play(self, writers):
        self.writers += writers
        for writer in writers:
            writer.thread.start()
        while (alive := [writer for writer in writers if not writer.outcome]) or self.late:
            self.now += 1
            for due in [due for due in self.late if due[0] <= self.now]:
                self.late.remove(due)
                due[1]()
                self.check()
            if awake := [writer for writer in alive if writer.asleep_until <= self.now]:
                writer = self.random.choice(awake)
                writer.turn.release()
                self.turn.acquire()
                if self.faults and self.random.random() < (0.1 if writer.next_request in CHANGES else 0.01):
                    writer.asleep_until = self.now + self.random.randrange(200)
                    self.events["pauses"] += 1
        for writer in writers:
            if isinstance(writer.outcome, BaseException):
                raise writer.outcome
            self.events[writer.outcome] += 1


def run(seed, url, folder):
    """Returns how often each kind of event happened."""
    with mock.patch.object(parallel, "IO_THREADS", 1):
        schedule = Schedule(seed, url, folder)
        schedule.play([Writer(schedule, 0, 2)])
        writers = [Writer(schedule, number, schedule.random.choice([0, 3, 4, 5])) for number in (1, 2, 3)]
        for writer in writers:
            writer.asleep_until = schedule.now + schedule.random.randrange(150)
        schedule.faults = True
        schedule.play(writers)
        schedule.faults = False
        schedule.play([last := Writer(schedule, 4, 1)])
        schedule.check()
    assert (last.outcome, schedule.run.latest.meta) == ("finished", {"writer": 4})
    needed = {file.hash for one in schedule.run.checkpoints for _, file in stored(one).manifest.files()}
    assert {name.partition(".")[0] for name in Bucket(url).list("objects")} == needed
    return schedule.events


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    total = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        with tempfile.TemporaryDirectory() as store, tempfile.TemporaryDirectory() as folder:
            print(f"seed {seed}", end="\r", flush=True)
            total += run(seed, Path(store).as_uri(), Path(folder))
    print(dict(total))
