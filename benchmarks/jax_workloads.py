"""Training states of JAX arrays, and how each changes between two saves."""

import functools

import jax
import numpy as np

from benchmarks.common import BATCH, ENVS, FEATURES

WIDTHS = {"obs": 376, "next_obs": 376, "action": 17, "reward": 1}  # a humanoid's transitions
donating = functools.partial(jax.jit, donate_argnums=0)


@donating
def flip(tree):
    """The shortest training step. Done twice, it changes nothing."""
    return jax.tree.map(lambda array: array.at[(0,) * array.ndim].multiply(-1), tree)


@donating
def train(model):
    return jax.tree.map(lambda array: array * 0.999 + 0.001, model)


@functools.partial(donating, static_argnums=3)
def add(replay, rows, at, axis):
    return jax.tree.map(lambda array, new: jax.lax.dynamic_update_slice_in_dim(array, new, at, axis), replay, rows)


def loss_of(params, batch):
    out = batch
    for layer in params.values():
        out = jax.numpy.tanh(out @ layer["kernel"] / FEATURES + layer["bias"])
    return jax.numpy.square(out - batch).mean()


@functools.partial(donating, static_argnums=1)
def act_and_learn(state, axis):
    """Adds a step of each env to the buffer, and takes a step of Adam on a batch from it."""
    model, replay, count = state["model"], state["replay"], state["count"]
    acting, *sampling = jax.random.split(jax.random.fold_in(jax.random.key(0), count), 3)
    rows = jax.random.uniform(acting, (ENVS, FEATURES))
    replay = jax.lax.dynamic_update_index_in_dim(replay, rows, count % replay.shape[axis], axis)
    picks = [jax.random.randint(key, (BATCH,), 0, size) for key, size in zip(sampling, replay.shape[:2], strict=True)]
    loss, grads = jax.value_and_grad(loss_of)(model["params"], replay[tuple(picks)])
    mu = jax.tree.map(lambda old, grad: 0.9 * old + 0.1 * grad, model["mu"], grads)
    nu = jax.tree.map(lambda old, grad: 0.999 * old + 0.001 * grad**2, model["nu"], grads)
    params = jax.tree.map(lambda old, mean, square: old - 1e-5 * mean / (square**0.5 + 1e-8), model["params"], mu, nu)
    return {"model": {"params": params, "mu": mu, "nu": nu}, "replay": replay, "count": count + 1}, loss


def size_of(tree):
    return sum(array.nbytes for array in jax.tree.leaves(tree))


class Workload:
    """Weights and Adam's two moments, and a full replay buffer if it has bytes. All of it is incompressible noise."""

    axis, device = 0, None  # of the buffer's time, and JAX's default one

    def __init__(self, width=540, layers=4, replay_bytes=0):
        self.rng, self.added = np.random.default_rng(0), 0
        self.new_rows = replay_bytes // (100 * 4 * sum(WIDTHS.values()))
        self.state = {"model": {part: self._layers(width, layers) for part in ("params", "mu", "nu")}}
        if replay_bytes:
            self.state["replay"] = self._rows(100 * self.new_rows)

    def _noise(self, *shape):
        return jax.numpy.array(self.rng.random(shape, np.float32), device=self.device)

    def _layers(self, width, count):
        return {f"dense{n}": {"kernel": self._noise(width, width), "bias": self._noise(width)} for n in range(count)}

    def _rows(self, count):
        return {name: self._noise(count, width) for name, width in WIDTHS.items()}

    def advance(self):
        """Returns the number of bytes that changed."""
        state, rows = self.state, {}
        state["model"] = train(state["model"])
        if "replay" in state:
            rows = self._rows(self.new_rows)
            state["replay"] = add(state["replay"], rows, self.added % 100 * self.new_rows, self.axis)
            self.added += 1
        jax.block_until_ready(state)
        return size_of(state["model"]) + size_of(rows)

    def step(self):
        self.state.update(jax.block_until_ready(flip(self.state)))


class Envs(Workload):
    """A full buffer with a row for each env. Time is its first axis, or its second if it is env-major.

    The model is tiny, since its bytes would otherwise flatter the ratio of those written to those changed.
    """

    def __init__(self, nbytes, *, env_major, device=None):
        self.axis, self.device = int(env_major), device
        super().__init__(width=FEATURES)
        self.new_rows = max(1, round(nbytes) // (100 * 4 * ENVS * FEATURES))
        self.state["replay"] = self._rows(100 * self.new_rows)

    def _rows(self, count):
        return self._noise(ENVS, count, FEATURES) if self.axis else self._noise(count, ENVS, FEATURES)


class Loop(Envs):
    """One small compiled step for each pass of a Python loop, so that the speed of launching it is the limit."""

    def __init__(self, nbytes, *, env_major):
        super().__init__(nbytes, env_major=env_major)
        self.state["count"] = jax.numpy.zeros((), np.int32)

    def step(self):
        state, loss = act_and_learn(self.state, self.axis)
        self.state.update(state)
        return float(loss)  # as logging does. It has to wait behind any long copy to the host.


def build(name, scale, *, on_gpu):
    """`scale` shrinks the large sizes, for a rehearsal."""
    return {
        "small": Workload,
        "large": lambda: Workload(round(2048 * scale**0.5), 20),
        "floats": lambda: Workload(replay_bytes=round((4e9 if on_gpu else 2e9) * scale)),
        "huge": lambda: Workload(replay_bytes=round(20e9 * scale)),
        "env-major": lambda: Envs(4e9 * scale, env_major=True),
        "host": lambda: Envs(1e9 * scale, env_major=True, device=jax.devices("cpu")[0]),
        "loop": lambda: Loop(4.3e9 * scale, env_major=False),
        "env-major-loop": lambda: Loop(4.3e9 * scale, env_major=True),
    }[name]()
