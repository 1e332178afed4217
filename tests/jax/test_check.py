"""`savegame check` and `savegame run --check` on JAX scripts."""

import sys

import jax
import jax.numpy as jnp
import pytest

import savegame
from tests.support import run_python

SCRIPT = """
import dataclasses, functools
import jax, jax.numpy as jnp

@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Learner:
    params: dict
    speed: jax.Array

@functools.partial(jax.jit, donate_argnums=0)
def update(learner, key):
    key, sub = jax.random.split(key)
    speed = 0.9 * learner.speed + jax.random.normal(sub, (2,), jnp.bfloat16)
    return Learner({"w": learner.params["w"] + speed}, speed), key

key, total = jax.random.key(0), jnp.zeros(2)
learner = first = Learner({"w": jnp.ones(2)}, jnp.zeros(2, jnp.bfloat16))
"""
PLAIN = """
for i in range(8):
    learner, key = update(learner, key)
"""
LISTED = """
import savegame
state = {"sum": savegame.attrs(globals(), "total"), MORE
}
with savegame.Checkpointer("run", state, total=8) as ckpt:
    for i in range(ckpt.resume(), 8):
        learner, key = update(learner, key)
        total += learner.params["w"]
        ckpt.step(i + 1)
"""


@pytest.fixture
def check(tmp_path):
    def run(loop, *command, returncode=0):
        (tmp_path / "train.py").write_text(SCRIPT + loop)
        words = "-m", "savegame", *command, "--strict", "--", sys.executable, "train.py"
        return run_python(*words, cwd=tmp_path, returncode=returncode).stdout

    return run


@pytest.mark.slow
def test_the_advice_names_the_rebound_variables_and_mends_the_script(check):
    output = check(LISTED.replace("MORE", ""), "check", returncode=1)
    line = output.partition("Add to `state`:")[2].split("\n")[1].strip()
    assert line == '"variables": savegame.attrs(globals(), "key", "learner"),'
    assert check(LISTED.replace("MORE", line), "check").startswith("Exact:")


def test_a_script_without_savegame(check):
    output = check(PLAIN, "run", "run", "--check")
    assert output == "Exact: resumed at step 3, the run matched the straight one up to step 8.\n"


def test_parameters_that_stand_still_make_it_inconclusive():
    def build():
        return {"loop": {"params": {"kernel": jnp.ones(2)}, "obs": jnp.zeros(2), "key": jax.random.key(0)}}

    def advance(state):
        loop = state["loop"]
        loop["key"], sub = jax.random.split(loop["key"])
        loop["obs"] = jax.random.normal(sub, (2,))

    assert savegame.check_resume(build, advance).verdict == "inconclusive"


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_a_restart_with_another_key_says_so(tmp_path, capsys, make):
    def says_so(loop):
        with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
            step = ckpt.resume()
            loop["rng"] = jax.random.split(loop["rng"])[0]
            ckpt.save(step + 1)
        return "began with another key (loop.rng)" in capsys.readouterr().err

    loops = [{"rng": jax.random.split(make(seed))[0]} for seed in (1, 2, 1)]
    assert [says_so(loop) for loop in (*loops, loops[-1])] == [False, True, False, False]
