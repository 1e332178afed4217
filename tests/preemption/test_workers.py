"""A signal to the whole process group, as from Ctrl-C or a scheduler, while envs run in worker processes."""

from signal import SIGINT, SIGTERM, SIGUSR1

import pytest

import savegame
from tests.support import assert_same, run_code

pytestmark = pytest.mark.floor

TRAINING = """
    import gymnasium as gym

    def make(context):
        envs = gym.vector.AsyncVectorEnv([lambda: gym.make("CartPole-v1")] * 2, context=context)
        envs.reset(seed=0)
        return envs

    def main(directory, context, made, stop_at):
        np.random.seed(0)
        state = {"sums": np.zeros((2, 4))}
        if made == "before":
            state["envs"], evaluation = make(context), make("fork")
        try:
            with savegame.Checkpointer(directory, state, every=None, total=40) as ckpt:
                if made == "inside":
                    state["envs"], evaluation = make(context), make("fork")
                envs = state["envs"]
                for i in range(ckpt.resume(), 40):
                    evaluation.step([0, 1])
                    state["sums"] += envs.step(np.random.randint(2, size=2))[0]
                    if i == int(stop_at):
                        pause("update")
                    state["sums"] += envs.step(np.random.randint(2, size=2))[0]
                    ckpt.step(i + 1)
                print("exact", ckpt.resumed and ckpt.resumed.exact)
        finally:
            envs.close(), evaluation.close()
            if context != "forkserver":  # whose server dies, so that nobody collects the exit codes
                assert [worker.exitcode for worker in envs.processes + evaluation.processes] == [0] * 4
            print("closed")

    if __name__ == "__main__":
        for directory in sys.argv[1].split(","):
            main(directory, *sys.argv[2:])
"""


@pytest.mark.slow_on_floor
@pytest.mark.parametrize(
    ("context", "made", "number"),
    [
        ("fork", "before", SIGTERM),
        ("fork", "inside", SIGTERM),
        ("fork", "before", SIGINT),
        ("spawn", "inside", SIGUSR1),
        ("forkserver", "before", SIGTERM),
    ],
)
def test_workers_survive_and_close_normally_and_the_restart_is_exact(start, tmp_path, context, made, number):
    job = start(TRAINING, "run", context, made, 12)
    job.signal_at("update", number, group=True)
    assert job.finish(128 + number) == ["closed"]
    assert [checkpoint.step for checkpoint in savegame.Run(tmp_path / "run").checkpoints] == [13]
    assert job.errors.count("Stopping on") == 1

    assert start(TRAINING, "run,straight", "fork", made, -1).finish(0) == [
        "exact True",
        "closed",
        "exact None",
        "closed",
    ]
    assert_same(savegame.load(tmp_path / "run", "sums"), savegame.load(tmp_path / "straight", "sums"))


ENVS = """
    import gymnasium as gym
    def make():
        envs = gym.vector.AsyncVectorEnv([lambda: gym.make("CartPole-v1")] * 2, context="fork")
        envs.reset(seed=0)
        return envs
"""


def test_workers_can_still_be_terminated_and_do_not_hold_up_the_exit(start):
    code = """
    before, forgotten = make(), make()
    ckpt = savegame.Checkpointer("run", {"x": {}}).__enter__()
    inside = make()
    for envs in before, inside, forgotten:
        envs.step([0, 0])
    before.close(terminate=True), inside.close(terminate=True)
    print("terminated")
    """
    assert start(ENVS + code).finish(0) == ["terminated"]


def test_after_the_block_workers_and_their_class_are_as_they_were(start):
    code = """
    constructor, envs = gym.vector.AsyncVectorEnv.__init__, make()
    envs.step_async(np.array([0, 1]))  # a step that is under way is not disturbed
    with savegame.Checkpointer("run", {"x": {}}) as ckpt:
        observations = envs.step_wait()[0]
        for _ in range(600):  # nor do notices pile up in a worker that is idle
            ckpt._signals.uninstall(), ckpt._signals.install()
    assert (observations == make().step(np.array([0, 1]))[0]).all()
    assert gym.vector.AsyncVectorEnv.__init__ is constructor
    envs.step([0, 0])
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    pause("outside")
    for worker in envs.processes:
        worker.join()
        print(worker.exitcode)
    """
    job = start(ENVS + "    import gc; gc.freeze()\n" + code)  # keeps the search for envs short
    job.signal_at("outside", SIGUSR1, group=True)
    assert job.finish(0) == [str(-SIGUSR1)] * 2


def test_with_dead_workers_the_rest_is_committed_and_marked_inexact(start, tmp_path):
    code = """
    envs, weights = make(), np.zeros(3)
    with savegame.Checkpointer("run", {"envs": envs, "weights": weights}) as ckpt:
        if ckpt.resume():
            envs.step([0, 1])
            print(ckpt.resumed.exact, weights, "envs" in " ".join(ckpt.resumed.inexact))
            sys.exit()
        weights += 7
        envs.processes[0].kill(), envs.processes[0].join()
        pause("here")
        ckpt.step(1)
    """
    job = start(ENVS + code)
    job.signal_at("here", SIGTERM, group=True)
    job.finish(143)
    assert start(ENVS + code).finish(0) == ["False [7. 7. 7.] True"]


def test_a_worker_that_missed_the_end_of_the_run_does_not_hold_up_the_exit(tmp_path):
    code = """
        import multiprocessing, time, savegame
        from savegame import children

        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=lambda: theirs.recv(), daemon=True).start()
        nudge = children.Line.nudge
        with savegame.Checkpointer("run", {"loop": {}}) as ckpt:
            ckpt.resume()
            with children.holding(children.lines(), 10):  # by when it outlasts SIGTERM
                pass
            time.sleep(0.2)
            children.Line.nudge = lambda line: None  # as when the signal comes just before a read
        children.Line.nudge = nudge
    """
    assert run_code(code, cwd=tmp_path, timeout=30).returncode == 0
