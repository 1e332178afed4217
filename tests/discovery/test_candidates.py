"""Which loops the search finds in a program's source. Each that it should find is marked there.

`# sure` is a loop that counts as it is, and `# if` one that the live objects have to confirm.
"""

import sys
import textwrap

import pytest

from savegame import SavegameError
from savegame.discovery import candidates, sources

pytestmark = pytest.mark.pythons

FOUND = {
    "gradients outrank an env, whatever the functions are called": """
        def train(env):
            for _ in range(9):
                env.step(0)
        def frobnicate(loss):
            for _ in range(9):  # sure
                loss.backward()
        train(None), frobnicate(None)
    """,
    "an env outranks state": """
        for key in config:
            table[key] = 0
        for episode in range(9):  # sure
            while not env.step(0): pass
    """,
    "state outranks printing": """
        for name in names:
            print(name)
        for generation in range(9):  # sure
            mean = mean + noise()
    """,
    "offline and then online": """
        for step in range(9):  # sure
            loss.backward()
        while step < 99:  # sure
            env.step(0), loss.backward()
    """,
    "the outer loop of nested functions": """
        def epoch():
            for batch in loader:
                loss.backward()
        for seed in range(3):  # sure
            epoch()
    """,
    "an inner loop that also runs on its own": """
        def epoch():
            for batch in loader:  # sure
                loss.backward()
        epoch()
        for seed in range(3):  # sure
            epoch()
    """,
    "gradients in code that nothing calls do not hide the loop": """
        def unused():
            for _ in range(9):  # sure
                loss.backward()
        for _ in range(9):  # sure
            env.step(0)
    """,
    "a function that a factory makes and jit wraps": """
        import jax
        from jax import grad as derive
        def make():
            def inner(w):
                for _ in range(4):
                    w = w - derive(loss)(w)
                return w
            return jax.jit(inner)
        go = make()
        go(0)
        for _ in range(9):  # sure
            w = go(w)
        for _ in range(9):
            env.step(w)
    """,
    "an agent that is a parameter": """
        class Learner:
            def __call__(self, obs):
                obs.backward()
        def simulate(agent):
            while not done:  # if
                env.step(agent(obs))
        simulate(lambda obs: 0)
        learner = Learner()
        while steps < 9:  # sure
            simulate(learner)
    """,
    "one loop for agents with and without gradients": """
        class Deep:
            def improve(self):
                self.loss.backward()
        def fit(agent):
            for _ in range(9):  # sure
                env.step(0), agent.improve()
        fit(AGENTS[name]())
    """,
    "an agent that a config names": """
        import hydra
        agent = hydra.utils.instantiate(config)
        for _ in range(9):  # sure
            loss.backward()
        for _ in range(9):  # if
            env.step(0), agent.improve()
    """,
    "the consumer of a generator that trains": """
        def passes():
            while True:  # sure
                yield loss.backward()
        for result in enumerate(passes()):  # sure
            print(result)
    """,
    "not a generator of data, nor a wrapper's loop": """
        class Skip:
            def reset(self):
                for _ in range(30):
                    self.env.step(0)
        def transitions():
            while True:
                yield env.step(0)
        Skip().reset()
        stream = transitions()
        next(stream)
        for _ in range(9):  # sure
            table += next(stream)
    """,
    "a function that the command line chooses": """
        import fire
        def fit():
            for _ in range(9):  # sure
                loss.backward()
        for key in config:
            table[key] = 0
        fire.Fire()
    """,
    "a scan in chunks": """
        from jax import grad, lax
        def update(w, _):
            return w - grad(loss)(w), None
        for chunk in range(9):  # sure
            w, _ = lax.scan(update, w, length=9)
    """,
    "a loop of the user's around a framework": """
        from stable_baselines3 import PPO
        model = PPO()
        for _ in range(9):  # sure
            model.learn(100)
        for _ in range(9):
            env.step(0)
    """,
    "left to a framework, and then evaluated": """
        import stable_baselines3 as sb3
        sb3.PPO().learn(100)
        for _ in range(9):
            env.step(0)
    """,
    "left to a subclass of a framework's trainer": """
        import transformers
        class Mine(transformers.Trainer): pass
        Mine().train()
    """,
    "left to Lightning's command": """
        from lightning.pytorch.cli import LightningCLI
        LightningCLI(Model)
    """,
}

REFUSED = {
    "one compiled loop, the `jax.lax.scan` at train.py:12": """
        import jax
        def make():
            def go(w):
                def update(w, _):
                    def show(values):
                        for value in values:
                            log.append(value)
                    jax.debug.callback(show, w)
                    return jax.lax.scan(lambda w, _: (w - jax.grad(loss)(w), None), w, length=2)
                unused = 0
                return jax.lax.scan(update, w, length=9)
            return go
        w = jax.jit(make())(0)
        for _ in range(9):
            env.step(w)
    """,
    "one compiled loop, the `fori_loop`": """
        from jax.lax import fori_loop
        fori_loop(0, 9, lambda i, w: w + noise(i), 0)
    """,
    "trains in work.., which it runs in another process": """
        import multiprocessing
        def work():
            for _ in range(9):
                loss.backward()
        for _ in range(4):
            workers.append(multiprocessing.Process(target=work))
    """,
    "uses savegame itself": """
        import savegame
        for _ in savegame.resumable(range(9), "run"): pass
    """,
    "train.py uses savegame itself": """
        import stable_baselines3 as sb3
        from savegame.integrations.sb3 import SavegameCallback
        sb3.PPO().learn(100, SavegameCallback("run"))
    """,
    "have no loop": "print(1)",
}


@pytest.fixture
def find(tmp_path, monkeypatch):
    """Returns the marks that the loops found would have, and those that the files have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")

    def search(script, others=()):
        marked = {}
        for name, text in {"train.py": script, **dict(others)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
            lines = enumerate(text.splitlines(), 1)
            marked |= {f"{name}:{number}": line.partition("# ")[2] for number, line in lines if "# " in line}
        sys.path_importer_cache.clear()
        found = candidates.find(sources.read(tmp_path / "train.py"))
        return {str(one).split()[0]: "if" if one.wanted else "sure" for one in found}, marked

    return search


@pytest.mark.parametrize("script", FOUND.values(), ids=FOUND)
def test_the_loops_of_a_script(find, script):
    found, marked = find(script)
    assert found == marked


@pytest.mark.parametrize(("message", "script"), REFUSED.items(), ids=REFUSED)
def test_what_has_no_loop_to_save_in_is_told_why(find, message, script):
    with pytest.raises(SavegameError, match=message):
        find(script)


def test_imports_lead_through_packages_and_past_files_that_do_not_parse(find):
    trainer = """
        from ..parts import *
        class Trainer:
            def go(self):
                while self.n < 9:  # sure
                    descend()
        if __name__ == "__main__":
            for _ in range(9):
                descend()
    """
    files = {
        "project/__init__.py": "from .online.trainer import Trainer as Online",
        "project/online/trainer.py": trainer,
        "project/parts.py": "def descend():\n    loss.backward()",
        "old.py": "print 'hello'",
    }
    found, marked = find("import project\nif legacy: import old\nproject.Online().go()", files)
    assert found == marked


LIBRARY = """
    from learners import maths
    def fit(steps):
        for _ in range(steps):  # sure
            maths.descend()
    def never_called():
        for _ in range(9):
            maths.descend()
"""
INSTALLED = {
    "site-packages/learners/__init__.py": "raise ImportError('the search imports nothing')",
    "site-packages/learners/ppo/__init__.py": "from .fitting import fit",
    "site-packages/learners/ppo/fitting.py": LIBRARY,
    "site-packages/learners/maths.py": "def descend():\n    loss.backward()",
}


def test_a_loop_in_an_installed_library(find):
    script = "import functools\nfrom learners import ppo\ngo = functools.partial(ppo.fit, 9)\ngo()\n"
    found, marked = find(script + "for _ in range(9):\n    env.step(0)", INSTALLED)
    assert found == marked


def test_libraries_are_left_alone_if_a_loop_of_the_users_takes_gradients(find):
    found, _ = find("from learners import ppo\nppo.fit(9)\nfor _ in range(9):\n    loss.backward()", INSTALLED)
    assert found == {"train.py:3": "sure"}
