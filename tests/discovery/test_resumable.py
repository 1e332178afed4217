"""Each program runs straight through, and again with a stop and a fresh start, and must end the same."""

import logging
import random
import re
import signal

import numpy as np
import pytest

import savegame
from tests.discovery.support import CrashError, assert_resumes_exactly
from tests.support import assert_same, run_code

pytestmark = pytest.mark.pythons

PROGRAMS = {
    "module level": """
        w, total, recent = np.zeros(3), 0, collections.deque(maxlen=3)
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            noise = np.random.rand(3)
            if i % 3 == 0:
                held = noise
            w, total = w + held, total + random.random()
            recent.append(total)
        result = w, total, recent, i, noise
    """,
    "function": """
        def main():
            total, pair = 0, (1, 2)
            loop = savegame.resumable(range(3, 33, 3), D, every=2)
            for i in loop:
                tick()
                total += i * random.random()
                pair = pair[1], total
                last = total
            return loop, (total, pair, last, i)
        loop, result = main()
    """,
    "method": """
        class Trainer:
            made = 0
            def __init__(self):
                self.rng, self.w = np.random.default_rng(0), np.zeros(2)
            def update(self):
                Trainer.made += 1
                self.w = self.w + self.rng.random(2) * self.made
            def train(self):
                for _ in (loop := savegame.resumable(list("abcdefghij"), D, every=2)):
                    tick()
                    self.update()
                return loop
        trainer = Trainer()
        loop, result = trainer.train(), (trainer.w, Trainer.made)
    """,
    "globals of helpers": """
        import helpers
        from helpers import draw
        eps, log = 1.0, []
        def decay():
            global eps
            eps *= 0.9
            log.append(eps + draw())
        def main():
            for i in (loop := savegame.resumable(range(10), D, every=2)):
                tick()
                decay()
                helpers.count += 1
            return loop
        loop, result = main(), (eps, log, helpers.count, helpers.rng.random())
    """,
    "closures": """
        def counter():
            n = 0
            def count(seen=[]):
                nonlocal n
                n += 1
                seen.append(n)
                count.calls += 1
                return n + len(seen) + count.calls
            count.calls = 0
            return count
        def main():
            counts, total = [counter(), counter()], 0
            def add(x):
                nonlocal total
                total += x
            for i in (loop := savegame.resumable(range(10), D, every=2)):
                tick()
                add(counts[i % 3 > 0]())
            return loop, total
        loop, result = main()
    """,
    "bound methods and partials": """
        draw = np.random.default_rng(1).random
        push = functools.partial(lambda rows, x: rows.append(x) or sum(rows), [])
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            result = push(draw())
        result = float(result)
    """,
    "a config that training changes": """
        args, cfg, result = argparse.Namespace(lr=1.0, sizes=[1, 2], seed=0), {"eps": 1.0}, []
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            args.lr *= 0.5
            args.sizes.append(i)
            cfg["best"] = cfg.get("best", 0) + i
            result.append((args.lr, sum(args.sizes), cfg["best"]))
    """,
    "an unseeded constant": """
        goal, result = random.SystemRandom().random(), True
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            first = goal if i == 0 else first
            result &= first == goal
    """,
    "temporaries that cannot be saved": """
        result, began = 0, time.time()
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            squares = (x * x for x in range(i))
            with open(__file__) as file:
                result += sum(squares) + len(file.read(1))
            took = time.time() - began
    """,
    "lists that are alike and not the same": """
        a = b = []
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            b = [] if i == 1 else b
            a += [i] * (i > 5)
        result = a, b
    """,
    "a module that the loop copies": """
        import copy, torch
        torch.manual_seed(0)
        net, best = torch.nn.Linear(2, 1), None
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            net.weight.data += torch.rand(2)
            if i == 1:
                best = copy.deepcopy(net)
        result = net.state_dict(), best.state_dict()
    """,
    "items that a pass changes": """
        result = [{"score": 0} for _ in range(10)]
        for task in (loop := savegame.resumable(result, D, every=2)):
            tick()
            task["score"] = random.random()
    """,
    "rows that a pass changes": """
        result = np.zeros((10, 2))
        for row in (loop := savegame.resumable(result, D, every=2)):
            tick()
            row += random.random()
    """,
    "attributes that training adds to code": """
        import helpers
        class Tally:
            def add(self):
                Tally.n = getattr(Tally, "n", 0) + 1
        @functools.lru_cache(maxsize=4)
        def square(x):
            return x * x
        def note():
            note.n = getattr(note, "n", 0) + square(2)
            helpers.n = getattr(helpers, "n", 0) + 1
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            Tally().add(), note()
        result = Tally.n, note.n, helpers.n
    """,
    "count and break": """
        result = 0
        for i in (loop := savegame.resumable(itertools.count(5), D, every=2)):
            tick()
            result += random.random()
            if i == 14:
                break
            result *= 2
    """,
    "break at the end": """
        result = 0
        for i in (loop := savegame.resumable(itertools.count(), D, every=2)):
            tick()
            result += random.random()
            if i >= 9:
                break
    """,
    "break at the start": """
        result = 0
        for i in (loop := savegame.resumable(itertools.count(), D, every=2)):
            if i >= 10:
                break
            tick()
            result += random.random()
    """,
    "enumerate, zip and reversed": """
        rows, result = [[] for _ in range(12)], []
        pairs = zip(reversed(rows), np.linspace(1, 0, 10), itertools.count(5), dict.fromkeys("abcdefghijk").items())
        for i, (row, rate, n, (key, _)) in (loop := savegame.resumable(enumerate(pairs, 1), D, every=2)):
            tick()
            row.append(random.random())
            result.append((i, rate * row[0], n, key))
        result.append(rows)
    """,
    "an iterator that is read afterwards": """
        numbers, result = iter(range(10)), []
        for number in (loop := savegame.resumable(numbers, D, every=2)):
            tick()
            result.append(number)
        result.append(list(numbers))
    """,
    "a method of an object that the loop makes": """
        sample, result = random.Random(0).random, []
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            sample = random.Random(sample()).random
        result = sample()
    """,
    "a state_dict that asks a library and omits": """
        class Agent:
            def state_dict(self):
                return {"of a simulator": time.time()}
            def load_state_dict(self, state):
                pass
        agent = Agent()
        agent.replay = []
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            agent.replay.append(i)
        result = agent.replay
    """,
    "enumerate over a list that grows": """
        result = [0, 1]
        for i, task in (loop := savegame.resumable(enumerate(result), D, every=2)):
            tick()
            result += [task + i] if len(result) < 10 else []
    """,
    "rich's track": """
        from rich.progress import track
        result = 0
        for i in (loop := savegame.resumable(track(range(10), description="training"), D, every=2)):
            tick()
            result += i
    """,
    "classes of one name": """
        def scaled(factor):
            class Scale:
                by = factor
            return Scale()
        result, pair, rows = 0, [scaled(2), scaled(3)], [{"n": [n]} for n in range(1500)]
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            pair[:] = [type(pair[1])(), pair[0]] if i % 3 == 0 else pair
            result += i * pair[0].by + len(rows)
    """,
    "tqdm in enumerate": """
        from tqdm import tqdm
        result = 0
        for i, n in (loop := savegame.resumable(enumerate(tqdm(reversed(range(10)))), D, every=2)):
            tick()
            result += i * n
    """,
    "a state_dict that leaves things out": """
        class Agent:
            def __init__(self):
                self.w, self.replay, self.eps = np.zeros(2), [], 1.0
            def state_dict(self):
                return {"w": self.w}
            def load_state_dict(self, state):
                self.w, self.replay = state["w"], []
            def update(self):
                self.replay.append(self.eps)
                self.eps, self.late = self.eps * 0.9, getattr(self, "late", 0) + 1
                self.w += sum(self.replay) + self.late
        agent = Agent()
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            agent.update()
            if i == 1:
                first, agent = agent, __import__("copy").deepcopy(agent)
        result = agent.w, first.w
    """,
    "a state_dict that stands for an iterator": """
        class Cursor:
            def __init__(self):
                self.count, self.stride, self.items = 0, 2, itertools.count()
            def state_dict(self):
                return {"count": self.count}
            def load_state_dict(self, state):
                self.count, self.items = state["count"], itertools.count(state["count"])
            def next(self):
                self.count += 1
                return next(self.items) * self.stride
        cursor, result = Cursor(), 0
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            result += cursor.next()
    """,
    "functions and methods that the loop swaps": """
        class Counter:
            def __init__(self, count):
                self.count = count
            def next(self):
                self.count += 1
                return self.count
        def dense(x): return x
        def sparse(x): return -2 * x
        first, second = Counter(0), Counter(100)
        rngs = random.Random(0), random.Random(1)
        count, reward, draw, result = first.next, dense, rngs[0].random, 0
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            result += reward(count()) + draw()
            if i == 1:
                count, reward, draw = second.next, sparse, rngs[1].random
    """,
    "an import in the body": """
        __import__("helpers")
        result = 0
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            from helpers import draw
            result += draw()
    """,
    "singledispatch": """
        rng, noise, result = random.Random(0), functools.singledispatch(lambda x: x), 0.0
        noise.register(float, lambda x: x + rng.random())
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            result = noise(result)
    """,
    "a list that grows": """
        tasks, result = [0, 1, 2], 0
        for task in (loop := savegame.resumable(tasks, D, every=2)):
            tick()
            result += task
            if task < 7:
                tasks.append(task + 3)
    """,
    "a global that only the caller reads": """
        def main():
            global result
            for i in (loop := savegame.resumable(range(10), D, every=2)):
                tick()
                result = i
            return loop
        loop = main()
    """,
    "a hook on a tensor": """
        import torch
        def noisy():
            rng = random.Random(0)
            return lambda gradient: gradient + rng.random()
        w = torch.zeros(2, requires_grad=True)
        w.register_hook(noisy())
        optimizer = torch.optim.SGD([w], 0.1)
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            optimizer.zero_grad()
            loss = w.square().sum()
            loss.backward()
            optimizer.step()
        result = w.tolist(), loss.item()
    """,
    "a graph, which no CPU build of torch can make": """
        class Graph:
            def replay(self):
                globals()["hidden"]["total"] += random.random()
        Graph.__module__, Graph.__name__, Graph.__qualname__ = "torch.cuda", "CUDAGraph", "CUDAGraph"
        hidden, advance = {"total": 0.0}, Graph().replay
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            advance()
        result = hidden
    """,
    "tqdm by hand": """
        from tqdm import tqdm
        result, bar = 0, tqdm(total=10)
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            bar.update(2)
            result += bar.n
    """,
    "tqdm inside": """
        from tqdm import tqdm
        total, bar = 0, tqdm(range(10))
        for i in (loop := savegame.resumable(bar, D, every=2)):
            tick()
            total += i
            bar.set_description(str(total))
        result = total
    """,
    "tqdm outside": """
        from tqdm import tqdm
        result = 0
        for i in tqdm(loop := savegame.resumable(range(10), D, every=2)):
            tick()
            result += i
    """,
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.frameworks] * bool(re.search("torch|tqdm", PROGRAMS[name])))
        for name in PROGRAMS
    ],
)
def test_it_ends_as_a_straight_run_does_and_so_does_a_finished_run(name, start, tmp_path, capsys, caplog):
    (tmp_path / "helpers.py").write_text("import random\nrng, count = random.Random(0), 0\ndraw = lambda: rng.random()")
    straight = start(PROGRAMS[name], "straight")
    assert "savegame: starting a new run in" in capsys.readouterr().err
    with pytest.raises(CrashError):
        start(PROGRAMS[name], crash=6)
    caplog.clear()
    resumed = start(PROGRAMS[name])
    assert "from step 4\n" in capsys.readouterr().err
    finished = start(PROGRAMS[name])
    assert (resumed["passes"], finished["passes"]) == (6, 0)
    for found in (resumed, finished):
        assert_same(found["result"], straight["result"])
        assert found["loop"].resumed.exact
    assert "settings differ" not in caplog.text or name == "an unseeded constant"
    assert "had already finished at step 10" in capsys.readouterr().err or name == "break at the start"


@pytest.mark.parametrize("leave", ["return total", "break"])
def test_a_return_and_a_break_past_an_else_are_reached_again(start, leave):
    program = f"""
        def main(total=0):
            for i in savegame.resumable(range(10), D, every=2):
                total += random.random()
                if i == 6: {leave}
            else:
                return "never"
            return total
        result = main()
    """
    assert start(program)["result"] == start(program)["result"] != "never"


def test_an_error_in_the_line_of_a_break_finishes_nothing(start):
    program = """
        for i in savegame.resumable(range(10), D, every=2):
            if tick() or i == 8: break
            last = i
    """
    with pytest.raises(CrashError):
        start(program, crash=6)
    assert start(program)["passes"] == 5


def test_a_limit_that_is_raised_carries_the_run_on(start):
    program = """
        total = 0
        for i in savegame.resumable(itertools.count(), D):
            total += tick() or i
            if i + 1 >= LIMIT:
                break
    """
    start(program, LIMIT=5)
    longer = start(program, LIMIT=8)
    assert (longer["passes"], longer["total"]) == (3, sum(range(8)))


def test_what_cannot_be_saved_is_named_unless_it_is_excluded(start, caplog, capsys):
    program = """
        batches = __import__("os").walk(".")
        for i in (loop := savegame.resumable(range(4), D, exclude=EXCLUDE)):
            next(batches, None)
    """
    start(program, EXCLUDE=())
    assert "loop.batches" in caplog.text
    report = start(program, EXCLUDE=())["loop"].resumed
    assert not report.exact and "loop.batches" in report.inexact[0] and "inexactly" in capsys.readouterr().err
    start(program, "other", EXCLUDE=["batches"])
    assert start(program, "other", EXCLUDE=["batches"])["loop"].resumed.exact
    with pytest.raises(ValueError, match="exclude names 'batchs'"):
        start(program, EXCLUDE=["batchs"])


SEEDED = "import torch\ntorch.manual_seed(0)"
LEARNER = """
import copy, torch
net = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
"""
GAPS = {
    "loop.pending.0 has a graph": """
pending = []
for i in (loop := savegame.resumable(range(2), D)):
    pending.append(net(torch.ones(2)).square())
""",
    "loop.schedule has another function": """
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: t)
for i in (loop := savegame.resumable(range(2), D)):
    optimizer.step(), schedule.step()
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 0.9**t)
""",
    "loop.ahead is a Future": """
from concurrent.futures import Future
ahead = Future()
for i in (loop := savegame.resumable(range(2), D)):
    ahead.set_result(i)
    ahead = Future()
""",
    "loop.momentum has the id() of objects": """
momentum = {}
for i in (loop := savegame.resumable(range(2), D)):
    momentum[id(net.weight)] = momentum.get(id(net.weight), 0) + 1
""",
    "loop yields": """
def train():
    global loop
    for i in (loop := savegame.resumable(range(2), D)):
        yield i
seen = list(train())
""",
}


@pytest.mark.frameworks
@pytest.mark.parametrize("gap", GAPS)
def test_what_training_does_beyond_a_restore_is_warned_of_once_and_is_a_gap(start, caplog, gap):
    start(LEARNER + GAPS[gap])
    assert caplog.text.count(gap) == 1
    assert [text.startswith(gap) for text in start(LEARNER + GAPS[gap])["loop"].resumed.inexact] == [True]


@pytest.mark.frameworks
def test_an_optimizer_that_the_loop_makes_in_place_of_another_is_built_again(start, caplog):
    program = """
for i in (loop := savegame.resumable(range(10), D, every=2)):
    tick()
    optimizer.zero_grad(), net(torch.rand(2)).square().sum().backward(), optimizer.step()
    if i == 1:
        optimizer = torch.optim.Adam(net.parameters())
result = net.state_dict(), optimizer.state_dict()
"""
    assert_resumes_exactly(start, SEEDED + LEARNER + program, caplog)


@pytest.mark.frameworks
def test_an_optimizer_that_an_object_gains_is_built_again(start, caplog):
    program = """
class Agent:
    def update(self):
        if self.count % 3 == 0:
            self.inner = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        self.inner.zero_grad(), net(torch.rand(2)).square().sum().backward(), self.inner.step()
        self.count += 1
agent = Agent()
agent.count = 0
for i in (loop := savegame.resumable(range(10), D, every=2)):
    tick()
    agent.update()
result = agent.count, net.state_dict(), agent.inner.state_dict()
"""
    assert_resumes_exactly(start, SEEDED + LEARNER + program, caplog)


def test_a_relative_import_in_a_helper_is_followed(tmp_path):
    (package := tmp_path / "agent").mkdir()
    (package / "noise.py").write_text("import random\nrng = random.Random(0)")
    (package / "act.py").write_text("def act():\n    from .noise import rng\n    return rng.random()")
    code = """
        import sys, agent.noise, savegame
        from agent.act import act
        for i in savegame.resumable(range(int(sys.argv[1])), "run"):
            print(act())
    """
    rng = random.Random(0)
    assert [float(run_code(code, count, cwd=tmp_path).stdout) for count in (1, 2)] == [rng.random(), rng.random()]


@pytest.mark.parametrize("size", [None, 4])
def test_an_object_in_a_functions_cache_is_restored(start, caplog, size):
    program = f"""
        rng, result = functools.lru_cache({size})(lambda: np.random.default_rng(0)), []
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            result.append(rng().random())
    """
    assert_resumes_exactly(start, program, caplog)


def test_secrets_are_neither_stored_nor_printed_and_a_csv_writer_stays_live(start, caplog):
    program = """
        import csv, sys
        args, rows = argparse.Namespace(wandb_api_key=API_KEY, max_tokens=N), csv.writer(sys.stdout)
        for i in (loop := savegame.resumable(range(N), D)):
            rows.writerow([i, len(args.wandb_api_key)])
    """
    start(program, API_KEY="hunter1", N=1)
    report = start(program, API_KEY="hunter2", N=2)["loop"].resumed
    assert report.exact and "args.max_tokens" in report.changed and "hunter" not in caplog.text
    assert "hunter" not in (report.checkpoint.path / "manifest.json").read_text()


def test_edited_settings_hold_or_are_listed_as_overwritten(start, caplog):
    program = """
        class Env:
            def __init__(self, gravity):
                self.gravity, self.x, self.start_time = gravity, 0, time.time()
        args, run_name, seen = argparse.Namespace(seed=SEED, lr=LR), f"run_{time.time_ns()}", []
        env = Env(GRAVITY)
        for i in (loop := savegame.resumable(range(N), D, skip=SKIP, settings="saved", allow_new=["seed"])):
            env.x += 1
            seen.append((args.lr, env.gravity, len(run_name)))
    """
    start(program, SEED=1, LR=0.1, GRAVITY=9.8, N=2, SKIP=())
    with caplog.at_level(logging.WARNING):
        found = start(program, SEED=2, LR=0.5, GRAVITY=3.7, N=3, SKIP=())
    report = found["loop"].resumed
    assert found["seen"][-1][:2] == (0.5, 9.8)
    assert report.overwritten == [("loop.env.gravity", 3.7, 9.8)]
    assert report.changed["args.seed"] == (1, 2) and not any("run_name" in name for name in report.changed)
    assert "args.seed was 1, and is now 2" in caplog.text and "loop.env.gravity: 3.7 -> 9.8" in caplog.text
    found = start(program, SEED=2, LR=0.5, GRAVITY=3.7, N=4, SKIP=["loop.env.gravity"])
    assert found["seen"][-1][:2] == (0.5, 3.7)


def test_settings_stay_the_scripts_after_any_number_of_resumes(start):
    program = """
        args, total = argparse.Namespace(rate=N), 0
        for i in (loop := savegame.resumable(range(N), D)):
            total += args.rate * N
    """
    found = [start(program, N=count) for count in (1, 2, 3)][-1]
    assert found["total"] == 1 + 4 + 9
    assert list(found["loop"].resumed.checkpoint.load("loop")) == ["total"]


def test_another_seed_in_the_source_is_refused(start):
    program = "rng = np.random.default_rng(%d)\nfor i in savegame.resumable(range(2), D): rng.random()"
    start(program % 1)
    with pytest.raises(savegame.StateMismatchError, match=r"the seed 1 \(loop.rng\), and this start has 2"):
        start(program % 2)


def test_a_variable_that_the_script_has_gained_makes_the_resume_inexact(start):
    start("a = 0\nfor i in savegame.resumable(range(2), D): a += 1")
    found = start("a = b = 0\nfor i in (loop := savegame.resumable(range(3), D)): a += 1; b += 1")
    assert (found["a"], found["b"], found["loop"].resumed.new) == (3, 1, ["loop.b"])


def test_scores_and_given_items(tmp_path):
    rows, written = np.zeros((4, 2)), 0
    loop = savegame.resumable(range(6), tmp_path, state={"rows": savegame.Ring(rows, written=lambda: written)})
    for i in loop:
        rows[i % 4], written = i, written + 1
        loop.score(-abs(i - 2))
    run = savegame.Run(tmp_path)
    assert (run.best.step, run.latest.step, loop.resumed) == (3, 6, None)
    assert run.latest.load("rows")[:, 0].tolist() == [4, 5, 2, 3]


def test_what_would_resume_wrongly_is_refused(tmp_path):
    with pytest.raises(savegame.SavegameError, match="enumerate"):
        for _ in enumerate(savegame.resumable(range(3), tmp_path)):
            pass
    with pytest.raises(savegame.SavegameError, match="no `for` statement"):
        [i + 1 for i in savegame.resumable(range(3), tmp_path)]
    assert not list(tmp_path.iterdir())


def test_a_signal_saves_at_the_end_of_the_pass(tmp_path):
    program = """
        import os, signal, sys, savegame
        total = 0
        for i in savegame.resumable(range(10), sys.argv[1]):
            if i == 4:
                os.kill(os.getpid(), signal.SIGTERM)
            total += i
        print(total)
    """
    run_code(program, tmp_path, returncode=128 + signal.SIGTERM)
    assert savegame.Run(tmp_path).latest.step == 5
    assert run_code(program, tmp_path).stdout == "45\n"


NOTEBOOK = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.user_ns.update(D=sys.argv[1], N=int(sys.argv[2]))
for cell in (
    "import savegame, numpy as np\\nunrelated = (x for x in [])\\nw, n = np.zeros(1), 0",
    sys.argv[3] + "loop = savegame.resumable(range(N), D)\\n"
    "for i in loop:\\n    w += i\\n    n += 1\\n    loss = 2 * i",
    "print(w[0], n, loss, loop.resumed and loop.resumed.exact)",
):
    shell.run_cell(cell).raise_error()
"""


@pytest.mark.frameworks
@pytest.mark.parametrize("magic", ["", "%%time\n"])
def test_in_a_notebook(tmp_path, magic):
    outputs = [run_code(NOTEBOOK, tmp_path / "run", n, magic, IPYTHONDIR=str(tmp_path)).stdout for n in (3, 5, 5)]
    assert [text.splitlines()[-1] for text in outputs] == ["3.0 3 4 None", "10.0 5 8 True", "10.0 5 8 True"]


CONFIGS = {
    "omegaconf": """OmegaConf.create({"rate": RATE, "y": "${rate}", "x": "???", "agent": {"sizes": [RATE]}})""",
    "namespace": "argparse.Namespace(rate=RATE, agent=argparse.Namespace(sizes=[RATE]))",
}


@pytest.mark.parametrize("kind", ["namespace", pytest.param("omegaconf", marks=pytest.mark.frameworks)])
def test_an_edited_config_holds_where_a_saved_object_has_it(start, kind):
    program = f"""
        {"from omegaconf import OmegaConf" * (kind == "omegaconf")}
        class Agent:
            def __init__(self, cfg):
                self.cfg, self.total = cfg.agent, 0
        def main(cfg):
            agent, total = Agent(cfg), 0
            for i in (loop := savegame.resumable(range(N), D)):
                total += cfg.rate
                agent.total += agent.cfg.sizes[0]
            return loop.resumed, (total, agent.total)
        report, result = main({CONFIGS[kind]})
    """
    start(program, RATE=1, N=2)
    found = start(program, RATE=10, N=4)
    assert found["result"] == (22, 22) == start(program, RATE=10, N=4)["result"]
    assert (found["report"].changed["cfg.rate"], found["report"].overwritten) == ((1, 10), [])


@pytest.mark.frameworks
def test_an_edited_rate_and_schedule_are_listed_and_a_decayed_rate_is_not(start):
    program = """
        import torch
        net = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), LR)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, LENGTH)
        for i in (loop := savegame.resumable(range(3), D, settings="saved")):
            optimizer.step(), schedule.step()
    """
    start(program, LR=0.1, LENGTH=10)
    assert start(program, LR=0.1, LENGTH=10)["loop"].resumed.overwritten == []
    listed = {path: values for path, *values in start(program, LR=0.5, LENGTH=30)["loop"].resumed.overwritten}
    assert listed["loop.schedule.T_max"] == [30, 10] and listed["optimizer.param_groups.0.lr"][0] == 0.5
