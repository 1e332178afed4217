"""A small training loop with a mirror."""

from contextlib import ExitStack

import numpy as np

import savegame
from savegame.listeners import Mirror


class Alerts(list):
    """A listener that keeps the messages of alerts."""

    def alert(self, alert):
        self.append(alert.message)


def build(rows=64):
    return {"policy": {"w": np.zeros(3)}, "replay": np.zeros((rows, 128))}


def advance(state, step):
    state["policy"]["w"] += 1
    state["replay"][step % len(state["replay"])] = np.random.default_rng(step).random(128)


def train(directory, url, scores, state=None, wait=True, **options):
    """Resumes, takes a step for each of `scores`, and returns where it began and the state."""
    state, mirror = state or build(), Mirror(url)
    with savegame.Checkpointer(directory, state, every=1, listeners=[mirror], **options) as ckpt:
        start = ckpt.resume()
        for step, score in enumerate(scores, start + 1):
            advance(state, step)
            ckpt.step(step, score=score)
            if wait:
                ckpt.wait(), mirror.wait(60)
    return start, state


def steps(where):
    return [checkpoint.step for checkpoint in savegame.Run(where).checkpoints]


class Job:
    """A Checkpointer that has resumed, and keeps only its newest checkpoint."""

    def __init__(self, directory, url, state=None, **options):
        self.state, self.mirror, self.alerts = state or build(), Mirror(url, **options), Alerts()
        self.ckpt = savegame.Checkpointer(directory, self.state, keep_last=1, listeners=[self.mirror, self.alerts])

    def __enter__(self):
        with ExitStack() as undo:
            undo.callback(self.ckpt.close)
            self.start = self.ckpt.resume()
            undo.pop_all()
        return self

    def save(self, step, **options):
        """Whether it reached the mirror."""
        advance(self.state, step)
        self.ckpt.save(step, **options)
        self.ckpt.wait()
        return self.mirror.wait(60)

    def __exit__(self, *error):
        self.ckpt.close()
