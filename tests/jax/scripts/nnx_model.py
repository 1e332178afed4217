"""An nnx model with dropout and batch norm, whose loop is in a function."""

import sys

import jax
import optax
from flax import nnx

import savegame


class Model(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.relu(self.norm(self.first(x)))))


@nnx.jit
def train(model, optimizer, metrics, rngs):
    x = jax.random.normal(rngs.data(), (16, 3))
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - x[:, :1]) ** 2).mean())(model)
    optimizer.update(model, gradients)
    metrics.update(loss=loss)


def main():
    model, rngs = Model(nnx.Rngs(0)), nnx.Rngs(data=1)
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
    for _ in savegame.resumable(range(12), sys.argv[1], every=4):
        train(model, optimizer, metrics, rngs)
    return [nnx.state(one) for one in (model, optimizer, metrics, rngs)]


states = main()
