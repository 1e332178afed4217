"""An actor and a critic in one file that knows nothing of savegame: Gymnasium, a NumPy buffer and `TrainState`s."""

import argparse
import random
import time

import flax
import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state


class Network(nn.Module):
    scale: jax.Array

    @nn.compact
    def __call__(self, *inputs):
        return self.scale * nn.Dense(1)(nn.tanh(nn.Dense(8)(jnp.concatenate(inputs, -1))))


class TrainState(train_state.TrainState):
    target_params: flax.core.FrozenDict


class Buffer:
    def __init__(self, size):
        self.rows, self.count = np.zeros((size, 8), np.float32), 0

    def add(self, *fields):
        self.rows[self.count % len(self.rows)] = np.concatenate(fields, None)
        self.count += 1

    def sample(self):
        return np.split(self.rows[np.random.randint(min(self.count, len(self.rows)), size=4)], [3, 4, 5], axis=1)


def create(network, key, *inputs):
    params = flax.core.freeze(network.init(key, *inputs))
    return TrainState.create(apply_fn=network.apply, params=params, target_params=params, tx=optax.adam(args.rate))


if __name__ == "__main__":
    args, start_time = argparse.Namespace(seed=1, steps=40, warmup=6, rate=0.01), time.time()
    random.seed(args.seed)
    np.random.seed(args.seed)
    key, actor_key, critic_key = jax.random.split(jax.random.PRNGKey(args.seed), 3)
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("Pendulum-v1", max_episode_steps=9)])
    envs.action_space.seed(args.seed)
    obs, _ = envs.reset(seed=args.seed)
    actor, critic, rb = Network(jnp.array(2.0)), Network(jnp.array(1.0)), Buffer(16)
    actor_state, critic_state = create(actor, actor_key, obs), create(critic, critic_key, obs, obs[:, :1])
    actor.apply, critic.apply = jax.jit(actor.apply), jax.jit(critic.apply)

    @jax.jit
    def train(actor_state, critic_state, key, obs, action, reward, after):
        key, noise = jax.random.split(key)
        then = actor.apply(actor_state.target_params, after) + 0.1 * jax.random.normal(noise, action.shape)
        wanted = reward + 0.9 * critic.apply(critic_state.target_params, after, then)
        loss, gradients = jax.value_and_grad(lambda params: ((critic.apply(params, obs, action) - wanted) ** 2).mean())(
            critic_state.params
        )
        ascent = jax.grad(lambda params: -critic.apply(critic_state.params, obs, actor.apply(params, obs)).mean())
        actor_state = actor_state.apply_gradients(grads=ascent(actor_state.params))
        return actor_state, critic_state.apply_gradients(grads=gradients), key, loss

    for global_step in range(args.steps):
        if global_step < args.warmup or random.random() < 0.2:
            action = envs.action_space.sample()
        else:
            action = jax.device_get(actor.apply(actor_state.params, obs))
        after, reward, *_ = envs.step(action)
        rb.add(obs, action, reward, after)
        obs = after
        if global_step >= args.warmup and global_step % 2:
            actor_state, critic_state, key, loss = train(actor_state, critic_state, key, *rb.sample())
        if global_step % 8 == 7:
            actor_state = actor_state.replace(target_params=actor_state.params)
            critic_state = critic_state.replace(target_params=critic_state.params)
        if global_step >= args.warmup + 2 and global_step % 5 == 0:
            print(f"loss {loss.item()}, {global_step / (time.time() - start_time):.0f} steps a second")
