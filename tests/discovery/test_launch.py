"""Which hooked loops become phases as a script runs, and that the hooks change nothing else."""

import ast
import itertools
import re
import sys
import textwrap

import pytest

import savegame
from savegame.discovery import jobs, rewriting
from savegame.discovery.orders import HOOK
from tests.support import ROOT, run_python

pytestmark = pytest.mark.pythons

LOSS = "class Loss:\n    total = 0\n    def backward(self):\n        self.total += 1\nloss = Loss()\n"


@pytest.fixture
def run(tmp_path):
    """Returns the result, with the heads of the loops that became phases as `phases`."""

    def start(script, *arguments, **more):
        (tmp_path / "train.py").write_text(LOSS + textwrap.dedent(script))
        words = ["-m", "savegame", "run", "run", "--", sys.executable, "train.py", *arguments]
        result = run_python(*words, cwd=tmp_path, **more)
        result.phases = re.findall(r"savegame: the loop (?:of phase \d+ )?is \S+  (.*)", result.stderr)
        return result

    return start


def test_the_live_objects_say_which_call_of_a_loop_trains(run):
    script = """
        import functools
        class Learner:
            def __call__(self, rate):
                self.improve()
            def improve(self):
                loss.backward()
        def simulate(agent, steps):
            for step in range(steps):
                agent()
        def prefill():
            return 0
        simulate(prefill, 5)
        print("prefilled", file=__import__("sys").stderr)
        simulate(functools.partial(Learner(), 0.1), 3)
        if loss.total > 99:
            for never in range(2):
                loss.backward()
    """
    result = run(script)
    assert result.phases == ["for step in range(steps):"] and result.stderr.startswith("prefilled")


def test_a_loop_that_is_declined_again_and_again_is_not_looked_into_each_time(run):
    script = """
        import savegame.discovery.confirming as confirming
        looks, look = [], confirming.leads_to
        confirming.leads_to = lambda *given: looks.append(1) or look(*given)
        def apply(function):
            for _ in range(2):
                function()
        def learn():
            loss.backward()
        [apply(int) for _ in range(500)]
        print(len(looks))
        apply(learn)
        if loss.total > 99:
            for never in range(2):
                loss.backward()
    """
    result = run(script)
    assert 0 < int(result.stdout) < 10 and result.phases == ["for _ in range(2):"]


@pytest.mark.frameworks
def test_torch_compiles_a_hooked_loop_without_a_break(run):
    script = """
        import torch
        def descend(x, weight):
            for _ in range(2):
                x = x * 2 if weight is None else torch.autograd.grad(x, weight)
            return x
        def compiled(function):
            return torch.compile(function, backend="eager", fullgraph=True)
        fast = compiled(descend)
        x = fast(torch.ones(()), None)
        for step in range(2):
            x = fast(x, None)
        print(x.item())
    """
    result = run(script)
    assert result.stdout == "64.0\n" and result.phases == ["for step in range(2):"]


def test_each_loop_that_starts_outside_another_is_a_phase(run):
    script = """
        def epoch():
            for batch in range(2):
                loss.backward()
        for first in range(2):
            epoch()
        epoch()
        print(loss.total)
    """
    result = run(script)
    assert result.phases == ["for first in range(2):", "for batch in range(2):"]
    assert "the loop of phase 2 is train.py:8" in result.stderr
    assert result.stdout == run(script).stdout == "6\n"


def test_a_loop_in_another_thread_or_process_is_no_phase(run, tmp_path):
    script = """
        import concurrent.futures, os
        def work():
            for step in range(3):
                loss.backward()
        concurrent.futures.ThreadPoolExecutor().submit(work).result()
        if not os.fork():
            work(), os._exit(loss.total)
        print(loss.total, os.waitstatus_to_exitcode(os.wait()[1]))
    """
    result = run(script)
    assert result.stdout == "3 6\n" and not result.phases and not (tmp_path / "run").exists()
    assert "nothing was saved" in result.stderr and "train.py:9  for step" in result.stderr


@pytest.mark.frameworks
def test_a_hooked_function_can_be_sent_to_another_python(run):
    script = """
        import cloudpickle, subprocess, sys
        def work():
            while loss.total < 3:
                loss.backward()
            print(loss.total)
        code = "import pickle, sys; pickle.load(sys.stdin.buffer)()"
        subprocess.run([sys.executable, "-c", code], input=cloudpickle.dumps(work), check=True)
    """
    assert run(script).stdout == "3\n"


def test_a_while_with_an_else_resumes(run):
    script = """
        import os
        while loss.total < int(os.environ["STEPS"]):
            loss.backward()
            print(loss.total)
        else:
            print("ended")
    """
    assert [run(script, STEPS=steps).stdout for steps in "233"] == ["1\n2\nended\n", "3\nended\n", "ended\n"]


def test_a_loop_in_an_installed_library_resumes(run, tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    fit = "def fit(loss, steps):\n    for step in range(steps):\n        loss.backward()\n        print(loss.total)"
    (library / "learner.py").write_text(fit)
    script = "import sys, learner\nlearner.fit(loss, int(sys.argv[1]))"
    outputs = [run(script, steps, PYTHONPATH=f"{library}:{ROOT / 'src'}").stdout for steps in (2, 4)]
    assert outputs == ["1\n2\n", "3\n4\n"] and savegame.Run(tmp_path / "run").latest.step == 4


def test_the_script_starts_before_numpy_is_imported(run):
    """So what it puts into the environment, such as a number of threads, takes effect."""
    assert run("import sys\nprint('numpy' in sys.modules)\nfor _ in [1]:\n    loss.backward()").stdout == "False\n"


def test_the_command_imports_no_code_for_saving():
    code = "import sys, savegame.cli.run; print({'numpy', 'savegame.state'} & sys.modules.keys())"
    assert run_python("-c", code).stdout == "set()\n"


LOOPS = """
def search(limit, wanted):
    n = 0
    while n < limit:
        n += 1
        if n == wanted:
            break
    else:
        return "ended", n
    for m in range(limit):
        n += 1 / (limit - 4)
    else:
        n = -n
    return "found", n
"""


def hooked(hook):
    tree = ast.parse(LOOPS)
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
    namespace = {HOOK: hook}
    exec(rewriting.compile_with_hooks(tree, dict(zip(loops, itertools.count())), "loops.py"), namespace)
    assert ast.dump(tree) == ast.dump(ast.parse(LOOPS))
    return namespace["search"]


def test_an_idle_hook_changes_neither_results_nor_lines():
    search = hooked(rewriting.IdleHook())
    assert [search(3, 2), search(3, 9), search(0, 1)] == [("found", 1), ("ended", 3), ("ended", 0)]
    with pytest.raises(ZeroDivisionError) as raised:
        search(4, 1)
    assert raised.tb.tb_next.tb_lineno == 11


@pytest.mark.parametrize("returning", [0, 1], ids=["while", "for"])
def test_the_hook_can_have_the_function_return_in_place_of_the_else(returning):
    class Hook(rewriting.IdleHook):
        def __call__(self, number, *iterable):
            self.has_returned = number == returning
            return () if self.has_returned else super().__call__(number, *iterable)

        def take_result(self):
            return sys._getframe(1).f_locals["n"]

    assert hooked(Hook())(3, 2) == 2 * returning


def test_a_jobs_folder_is_named_by_its_overrides():
    assert jobs.folder_name(["seed=1", "+lr=0.1"]) == "+lr=0.1,seed=1"
    assert jobs.folder_name([]) == "default"
    names = [
        jobs.folder_name([one]) for one in ("env=../a", "env=.._a", "env=..:a", "x=" + "y" * 300, "x=" + "y" * 301)
    ]
    assert len(set(names)) == 5 and all("/" not in name and len(name) < 200 for name in names)
