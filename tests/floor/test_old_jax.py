"""JAX 0.4, which lacks several of the calls that savegame makes in later releases."""

from tests.support import run_code

SCRIPT = """
    import collections, dataclasses, functools, sys
    import jax, jax.numpy as jnp, numpy as np, savegame
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    @dataclasses.dataclass(frozen=True)
    class Agent:
        params: dict
        steps: int

    jax.tree_util.register_pytree_node(Agent, lambda one: ((one.params, one.steps), None), lambda _, v: Agent(*v))
    Replay = collections.namedtuple("Replay", "rows moved")
    sharded = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), PartitionSpec("d"))

    @functools.partial(jax.jit, donate_argnums=1)
    def train(agent, rows, key):
        key, noise = jax.random.split(key)
        w = agent.params["w"] + jax.random.normal(noise, (3,), jnp.bfloat16)
        return Agent({"w": w}, agent.steps + 1), rows.at[agent.steps, :3].set(w.astype(float)), key

    first = agent = Agent({"w": jnp.zeros(3, jnp.bfloat16)}, 0)
    key = jax.random.key(0, impl="rbg") if hasattr(jax.random, "key_impl") else jax.random.PRNGKey(0)
    replay = Replay(jax.device_put(np.ones((1024, 1024), np.float32), sharded), jnp.zeros(2))
    for step in savegame.resumable(range(int(sys.argv[2])), sys.argv[1], every=1):
        agent, rows, key = train(agent, replay.rows, key)
        replay = Replay(rows, jax.device_put(replay.moved + 1, sharded) if step == 0 else replay.moved)
    for leaf in jax.tree_util.tree_leaves([first, agent, replay, jax.random.key_data(key)]):
        places = hasattr(leaf, "sharding") and leaf.sharding.devices_indices_map(leaf.shape)
        print(repr(leaf), np.asarray(leaf, float).sum(), places)
    params = {"w": jnp.zeros(3)}
    savegame.warm_start(params, sys.argv[1])
    assert (params["w"] == agent.params["w"]).all()
"""


def test_a_resume_is_exact(tmp_path):
    def run(name, steps):
        return run_code(SCRIPT, name, steps, cwd=tmp_path, XLA_FLAGS="--xla_force_host_platform_device_count=2")

    expected = run("straight", 6).stdout
    run("stopped", 3)
    resumed = run("stopped", 6)
    assert resumed.stdout == expected and "weak_type=True" in expected
    assert "from step 3\n" in resumed.stderr and "self-test" not in resumed.stderr


def test_an_env_pool_behind_compiled_code_is_a_gap_and_keeps_its_handle(tmp_path):
    code = """
        import sys, envpool, jax, jax.numpy as jnp, savegame
        envs = envpool.make("CartPole-v1", env_type="gymnasium", num_envs=2)
        envs.reset()
        handle, _, _, step = envs.xla()
        own, earned = handle.tobytes(), 0.0
        train = jax.jit(lambda handle: step(handle, jnp.zeros(2, jnp.int32)))
        carry = (0, {"handle": handle})
        for _ in savegame.resumable(range(int(sys.argv[1])), "run"):
            assert handle.tobytes() == own == carry[1]["handle"].tobytes()
            handle, (_, reward, *_) = train(handle)
            carry = (carry[0] + 1, {"handle": jnp.array(handle)})
            earned += reward.sum()
        print(earned, carry[0])
    """
    run_code(code, 2, cwd=tmp_path)
    resumed = run_code(code, 4, cwd=tmp_path)
    assert resumed.stdout == "8.0 4\n"
    assert "from step 2, inexactly" in resumed.stderr and "loop.envs cannot be captured" in resumed.stderr
