"""`savegame run` on programs whose loops JAX traces."""

import sys

from tests.support import run_python

SCAN = """
import jax, jax.numpy as jnp
print("started")
def update(w, _):
    return w - jax.grad(jnp.square)(w) / 4, None
print(jax.lax.scan(update, 1.0, length=3)[0])
"""

# Nothing in the source shows that `descend` is traced.
TRACED = """
import jax, jax.numpy as jnp
def descend(w):
    for _ in range(2):
        w = w - jax.grad(jnp.square)(w) / 4
    return w
def compiled(function):
    return jax.jit(function)
update = compiled(descend)
w = update(1.0)
for step in range(2):
    w = update(w)
print(w)
"""


def run(folder, script, **more):
    (folder / "train.py").write_text(script)
    return run_python("-m", "savegame", "run", "run", "--", sys.executable, "train.py", cwd=folder, **more)


def test_one_scan_is_told_so_before_it_starts(tmp_path):
    result = run(tmp_path, SCAN, returncode=1)
    assert not result.stdout and "`jax.lax.scan` at train.py:6" in result.stderr and "docs/jax.md" in result.stderr


def test_a_loop_under_a_trace_is_no_phase(tmp_path):
    result = run(tmp_path, TRACED)
    assert float(result.stdout) == 0.5**6
    assert [line for line in result.stderr.splitlines() if "the loop" in line] == [
        "savegame: the loop is train.py:11  for step in range(2):"
    ]
