"""With FAULT="WHAT STEP", process 1 gets the signal WHAT at that step, or is killed while it is "saving"."""

import os
import signal

import savegame
from savegame.store import fs


def arrange(process):
    if "FAULT" not in os.environ or process != 1:
        return
    what, step = os.environ["FAULT"].split()
    real_step, real_sync = savegame.Checkpointer.step, fs.fsync

    def die(*arguments):
        real_sync(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    def faulty_step(ckpt, number, **options):
        if number == int(step):
            ckpt.wait()  # so that the test knows which checkpoint is the newest
            if what == "saving":
                fs.fsync = die
            else:
                os.kill(os.getpid(), getattr(signal, what))
        return real_step(ckpt, number, **options)

    savegame.Checkpointer.step = faulty_step
