import signal
import threading
from signal import SIGINT, SIGTERM, SIGUSR1, SIGUSR2

import numpy as np
import pytest

import savegame
from tests.support import assert_same

TRAINING = """
    directory, where = sys.argv[1:]

    class Model:
        def __init__(self):
            self.weights, self.updates = np.zeros(4), 0
        def state_dict(self):
            if where == "snapshot" and self.updates == 4:
                pause(where)
            return {"weights": self.weights, "updates": self.updates}
        def load_state_dict(self, state):
            self.weights, self.updates = state["weights"], state["updates"]

    class Slow:
        def committed(self, checkpoint):
            if where == "writer" and checkpoint.step == 4:
                pause(where)

    np.random.seed(0)
    model = Model()
    with savegame.Checkpointer(directory, {"model": model}, every=4, total=10, listeners=[Slow()]) as ckpt:
        for i in range(ckpt.resume(), 10):
            model.weights += np.random.rand(4)
            if where == "update" and i == 4:
                pause(where)
            if where == "writer" and i == 4:
                ckpt.wait()
            model.updates += 1
            ckpt.step(i + 1)
"""


def steps(directory):
    return [checkpoint.step for checkpoint in savegame.Run(directory).checkpoints]


@pytest.mark.parametrize(
    ("where", "number"),
    [("update", SIGTERM), ("update", SIGUSR1), ("update", SIGINT), ("snapshot", SIGTERM), ("writer", SIGTERM)],
)
def test_one_save_at_the_next_step_and_the_restart_is_exact(start, tmp_path, where, number):
    job = start(TRAINING, "run", where)
    job.signal_at(where, number)
    job.finish(128 + number)
    assert steps(tmp_path / "run") == [4, 5]
    assert f"Stopping on {number.name}. A restart continues from step 5." in job.errors
    assert "Traceback" not in job.errors
    assert ("Ctrl-C again" in job.errors) == (number == SIGINT)

    start(TRAINING, "run", "nowhere").finish(0)
    draws, expected = np.random.RandomState(0), np.zeros(4)
    for _ in range(10):
        expected += draws.rand(4)
    assert_same(savegame.load(tmp_path / "run", "model"), {"weights": expected, "updates": 10})


def test_more_signals_do_not_break_the_save_and_the_first_gives_the_code(start, tmp_path):
    job = start("""
        class Slow:
            def committed(self, checkpoint):
                pause("saving")
        with savegame.Checkpointer("run", {"x": {}}, listeners=[Slow()]) as ckpt:
            pause("one"), pause("two")
            ckpt.step(1)
    """)
    job.signal_at("one", SIGUSR1)
    job.signal_at("two", SIGTERM, SIGINT)
    job.signal_at("saving", SIGTERM)
    job.finish(128 + SIGUSR1)
    assert steps(tmp_path / "run") == [1]


def test_a_second_ctrl_c_interrupts_at_once(start, tmp_path):
    job = start("""
        with savegame.Checkpointer("run", {"x": {}}, every=1) as ckpt:
            ckpt.step(1)
            pause("one"), pause("two")
            print("went on")
            ckpt.step(2)
    """)
    job.signal_at("one", SIGINT)
    job.signal_at("two", SIGINT)
    assert job.finish(-SIGINT) == []
    assert steps(tmp_path / "run") == [1]


def test_save_is_a_safe_point_too(start, tmp_path):
    job = start("""
        with savegame.Checkpointer("run", {"x": {}}) as ckpt:
            pause("here")
            ckpt.save(7, score=2.5, meta={"note": 1})
            print("went on")
    """)
    job.signal_at("here", SIGTERM)
    assert job.finish(143) == []
    (only,) = savegame.Run(tmp_path / "run").checkpoints
    assert (only.step, only.score, only.meta) == (7, 2.5, {"note": 1})


@pytest.mark.parametrize("ending", ["pass", "raise RuntimeError('the simulator is gone')"])
def test_a_signal_pending_at_the_end_is_raised_without_a_new_snapshot(start, tmp_path, ending):
    job = start(f"""
        try:
            with savegame.Checkpointer("run", {{"x": {{}}}}, every=2) as ckpt:
                ckpt.step(2), ckpt.step(3)
                pause("end")
                {ending}
        except savegame.Interrupted as stop:
            print(stop.signal, stop.step)
            raise
    """)
    job.signal_at("end", SIGTERM)
    assert job.finish(143) == ["15 2"]
    assert steps(tmp_path / "run") == [2]
    assert ("the simulator is gone" in job.errors) == (ending != "pass")


@pytest.mark.parametrize("on_error", ["raise", "warn"])
def test_when_the_last_save_fails_the_step_is_that_of_the_one_before(start, tmp_path, on_error):
    job = start(f"""
        import resource
        data = {{}}
        try:
            with savegame.Checkpointer("run", {{"data": data}}, every=2, on_error={on_error!r}) as ckpt:
                ckpt.step(2), ckpt.wait()
                data["large"] = np.random.rand(100_000)
                resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
                pause("full")
                ckpt.step(3)
        except savegame.Interrupted as stop:
            print(stop.step)
            raise
    """)
    job.signal_at("full", SIGTERM)
    assert job.finish(143) == ["2"]
    assert "Saving step 3" in job.errors
    assert steps(tmp_path / "run") == [2]


def test_an_earlier_handler_is_called_once_the_save_is_durable(start):
    job = start("""
        def requeue(number, frame):
            print("heard", number, "with step", savegame.Run("run").latest.step)
            sys.exit(3)
        signal.signal(signal.SIGUSR1, requeue)
        with savegame.Checkpointer("run", {"x": {}}) as ckpt:
            pause("one"), pause("two")
            ckpt.step(5)
    """)
    job.signal_at("one", SIGUSR1)
    job.signal_at("two", SIGUSR1)
    assert job.finish(3) == [f"heard {int(SIGUSR1)} with step 5"]


def test_a_handler_that_chains_to_ours_stays_and_does_not_loop(start):
    job = start("""
        signal.signal(signal.SIGTERM, lambda *_: print("first"))
        with savegame.Checkpointer("run", {"x": {}}):
            ours = signal.signal(signal.SIGTERM, lambda *arguments: (print("second"), ours(*arguments)))
        pause("between")
        with savegame.Checkpointer("run", {"x": {}}) as ckpt:
            pause("inside")
            ckpt.step(1)
    """)
    job.signal_at("between", SIGTERM)
    job.signal_at("inside", SIGTERM)
    assert job.finish(143) == ["second", "first", "second"]


def test_an_ignored_signal_stays_ignored_unless_it_is_asked_for(start):
    job = start("""
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        for name, signals in ("default", None), ("asked", [signal.SIGUSR1]):
            with savegame.Checkpointer(name, {"x": {}}, signals=signals) as ckpt:
                pause(name)
                ckpt.step(1)
            print(name, "went on")
    """)
    job.signal_at("default", SIGUSR1)
    job.signal_at("asked", SIGUSR1)
    assert job.finish(128 + SIGUSR1) == ["default went on"]


@pytest.mark.parametrize(
    ("signals", "number", "code", "saved"),
    [
        ("['USR2']", SIGUSR2, 128 + SIGUSR2, [1]),
        ("signal.SIGUSR2", SIGTERM, -SIGTERM, []),
        ("[]", SIGTERM, -SIGTERM, []),
    ],
)
def test_the_signals_can_be_chosen(start, tmp_path, signals, number, code, saved):
    job = start(f"""
        with savegame.Checkpointer("run", {{"x": {{}}}}, signals={signals}) as ckpt:
            pause("here")
            ckpt.step(1)
    """)
    job.signal_at("here", number)
    job.finish(code)
    assert steps(tmp_path / "run") == saved


@pytest.mark.parametrize(
    ("signals", "error", "text"),
    [
        ([signal.SIGKILL], ValueError, "SIGKILL"),
        (["SIGSEGV"], ValueError, "SIGSEGV"),
        (["SIGNOPE"], ValueError, "no signal 'SIGNOPE'"),
        ([0], ValueError, "no signal 0"),
        (False, TypeError, r"\[\] for none"),
        ([1.5], TypeError, "1.5"),
    ],
)
def test_unusable_signals_are_refused_before_anything_is_made(tmp_path, signals, error, text):
    with pytest.raises(error, match=text):
        savegame.Checkpointer(tmp_path / "run", {"x": {}}, signals=signals)
    assert not (tmp_path / "run").exists()


def test_handlers_are_put_back_in_whatever_order_blocks_end(start):
    job = start("""
        handlers = lambda: [signal.getsignal(one) for one in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)]
        signal.signal(signal.SIGUSR1, print)
        before = handlers()
        one, two = (savegame.Checkpointer(name, {"x": {}}) for name in "ab")
        assert handlers() == before
        one.__enter__(), two.__enter__()
        one.__exit__(None, None, None)
        assert not set(handlers()) & set(before)
        two.close()
        assert handlers() == before
        pause("outside")
    """)
    job.signal_at("outside", SIGTERM)
    job.finish(-SIGTERM)


def test_every_open_checkpointer_hears_the_signal(start, tmp_path):
    job = start("""
        with savegame.Checkpointer("a", {"x": {}}) as outer, savegame.Checkpointer("b", {"x": {}}) as inner:
            pause("here")
            try:
                inner.step(1)
            finally:
                outer.step(2)
    """)
    job.signal_at("here", SIGTERM)
    job.finish(143)
    assert (steps(tmp_path / "a"), steps(tmp_path / "b")) == ([2], [1])


def test_closing_on_another_thread_does_not_leave_the_signal_swallowed(start):
    job = start("""
        import threading
        ckpt = savegame.Checkpointer("run", {"x": {}}).__enter__()
        closer = threading.Thread(target=ckpt.close)
        closer.start(), closer.join()
        pause("closed")
    """)
    job.signal_at("closed", SIGTERM)
    job.finish(-SIGTERM)


def test_off_the_main_thread_it_works_without_signals(tmp_path):
    before, during = signal.getsignal(SIGTERM), []

    def train():
        with savegame.Checkpointer(tmp_path, {"x": {}}, every=1) as ckpt:
            during.append(signal.getsignal(SIGTERM))
            ckpt.step(1)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert during == [before]
    assert steps(tmp_path) == [1]


def test_in_a_notebook_the_kernel_lives_on(start):
    job = start("""
        import types
        sys.modules["IPython"] = types.SimpleNamespace(get_ipython=object)
        try:
            with savegame.Checkpointer("run", {"x": {}}) as ckpt:
                pause("here")
                ckpt.step(1)
        except KeyboardInterrupt:
            print(savegame.Run("run").latest.step)
    """)
    job.signal_at("here", SIGINT)
    assert job.finish(0) == ["1"]


def test_forked_children_drop_the_handlers_and_the_pending_signal(start, tmp_path):
    job = start("""
        import multiprocessing
        with savegame.Checkpointer("run", {"x": {}}) as ckpt:
            for _ in range(20):  # the signal comes before the child has run any code
                child = multiprocessing.get_context("fork").Process(target=signal.pause)
                child.start(), child.terminate(), child.join()
                assert child.exitcode == -signal.SIGTERM
            pause("here")
            if pid := os.fork():
                os.waitpid(pid, 0)
                ckpt.step(1)
        print("only the child leaves the block")
    """)
    job.signal_at("here", SIGTERM)
    assert job.finish(143) == ["only the child leaves the block"]
    assert steps(tmp_path / "run") == [1]
