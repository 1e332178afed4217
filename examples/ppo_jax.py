"""PPO on a gymnax env: one scan, run in chunks. Kill it at any moment and start it again."""

import argparse
import functools

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import savegame

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--directory", default="runs/ppo_jax")
parser.add_argument("--env", default="CartPole-v1", help="a gymnax env with flat observations and discrete actions")
parser.add_argument("--chunks", type=int, default=20)
parser.add_argument("--updates", type=int, default=10, help="updates in one chunk")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
ENVS, ROLLOUT, EPOCHS, BATCHES, GAMMA, LAMBDA, CLIP, RATE = 16, 128, 4, 4, 0.99, 0.95, 0.2, 1e-3

env, env_params = gymnax.make(args.env)


class Agent(nn.Module):
    @nn.compact
    def __call__(self, obs):
        def network(width):
            return nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(width)])(obs)

        return nn.log_softmax(network(env.num_actions)), network(1)[..., 0]


def chosen(log_probs, action):
    return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]


def collect(agent, game, key):
    """One step of every env."""
    env_state, obs, earned = game
    action_key, env_key = jax.random.split(key)
    log_probs, value = agent.apply_fn(agent.params, obs)
    action = jax.random.categorical(action_key, log_probs)
    step = jax.vmap(env.step, (0, 0, 0, None))
    after, env_state, reward, terminated, truncated, _ = step(
        jax.random.split(env_key, ENVS), env_state, action, env_params
    )
    done, earned = terminated | truncated, earned + reward
    row = obs, action, chosen(log_probs, action), value, reward, done, earned * done
    return (env_state, after, earned * ~done), row


def estimate(later, row):
    (advantage, next_value), (value, reward, done) = later, row
    advantage = reward + GAMMA * (1 - done) * (next_value + LAMBDA * advantage) - value
    return (advantage, value), advantage


def learn(agent, batch):
    obs, action, old_log_prob, advantage, target = batch
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

    def loss(params):
        log_probs, value = agent.apply_fn(params, obs)
        ratio = jnp.exp(chosen(log_probs, action) - old_log_prob)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        return (0.25 * jnp.square(value - target) - gain - 0.01 * entropy).mean()

    return agent.apply_gradients(grads=jax.grad(loss)(agent.params)), None


def update(carry, _):
    agent, game, key = carry
    key, rollout_key, order_key = jax.random.split(key, 3)
    game, rows = jax.lax.scan(functools.partial(collect, agent), game, jax.random.split(rollout_key, ROLLOUT))
    obs, action, log_prob, value, reward, done, returns = rows
    last = jnp.zeros(ENVS), agent.apply_fn(agent.params, game[1])[1]
    _, advantage = jax.lax.scan(estimate, last, (value, reward, done), reverse=True)
    orders = jax.random.permutation(order_key, jnp.tile(jnp.arange(ROLLOUT * ENVS), (EPOCHS, 1)), 1, independent=True)
    places = orders.reshape(EPOCHS * BATCHES, -1)
    batches = [x.reshape(-1, *x.shape[2:])[places] for x in (obs, action, log_prob, advantage, advantage + value)]
    agent, _ = jax.lax.scan(learn, agent, batches)
    return (agent, game, key), (returns.sum(), done.sum())


@functools.partial(jax.jit, donate_argnums=0)
def train(carry):
    """A chunk of the run, and the mean return of the episodes that ended in it."""
    carry, (returns, episodes) = jax.lax.scan(update, carry, length=args.updates)
    return carry, returns.sum() / jnp.maximum(episodes.sum(), 1)


@jax.jit
def start(key):
    key, weights_key, env_key = jax.random.split(key, 3)
    obs, env_state = jax.vmap(env.reset, (0, None))(jax.random.split(env_key, ENVS), env_params)
    rate = optax.linear_schedule(RATE, 0, args.chunks * args.updates * EPOCHS * BATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))
    agent = TrainState.create(apply_fn=Agent().apply, params=Agent().init(weights_key, obs), tx=optimizer)
    return agent, (env_state, obs, jnp.zeros(ENVS)), key


agent, game, key = start(jax.random.key(args.seed))
for chunk in savegame.resumable(range(args.chunks), args.directory, every=1):
    (agent, game, key), mean_return = train((agent, game, key))
    print(f"chunk {chunk + 1}: mean return {mean_return:.1f}", flush=True)
