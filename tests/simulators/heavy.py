"""The simulators that only `make test-all` installs. Each function imports its own."""

import gymnasium as gym
import numpy as np

from tests.envs.harness import digest
from tests.simulators.harness import Player


def pusht():
    import pymunk

    # PushT sums its reward over a set of shapes, whose order differs between processes.
    shapes = pymunk.Body.shapes.fget
    pymunk.Body.shapes = property(lambda body: sorted(shapes(body), key=lambda shape: shape.area))
    return Player(gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state", max_episode_steps=15))


class Seeding(Player):
    """panda-gym and ManiSkill draw a new seed at each reset that is given none."""

    def advance(self):
        if not self.has_ended:
            return super().advance()
        self.has_ended = False
        return digest(self.env.reset(seed=int(self.env.action_space.np_random.integers(1000)))[0]), False


PUSHT = {"pusht": pusht}
BULLET = {
    "ant": lambda: Player(gym.make("pybullet_envs_gymnasium:AntBulletEnv-v0", max_episode_steps=15)),
    "panda": lambda: Seeding(gym.make("panda_gym:PandaPush-v3", max_episode_steps=8)),
}


class Procgen(Player):
    def __init__(self):
        import procgen

        self.env = procgen.ProcgenEnv(2, "starpilot", rand_seed=1, num_threads=0)
        self.env.reset()
        self.generator = np.random.default_rng(1)

    def advance(self):
        observation, reward, done, _ = self.env.step(self.generator.integers(15, size=2))
        return digest([observation, reward, done]), bool(done[0])


PROCGEN = {"starpilot": Procgen}


class Robosuite(Player):
    def __init__(self):
        import robosuite

        np.random.seed(1)
        options = {"has_offscreen_renderer": False, "use_camera_obs": False, "horizon": 4, "seed": 1}
        self.env, self.has_ended = robosuite.make("Lift", robots="Panda", **options), False
        self.env.reset()
        self.generator = np.random.default_rng(1)

    def advance(self):
        if self.has_ended:
            self.has_ended = False
            return digest(dict(self.env.reset())), False
        observation, reward, self.has_ended, _ = self.env.step(self.generator.uniform(*self.env.action_spec))
        return digest([dict(observation), reward]), self.has_ended


ROBOSUITE = {"lift": Robosuite}


class ManiSkill(Seeding):
    def __init__(self):
        import mani_skill.envs  # noqa: F401
        import sapien

        # The real ones need a Vulkan device, though nothing is drawn.
        sapien.render.RenderMaterial = lambda **options: None
        for name in [name for name in dir(sapien.ActorBuilder) if "visual" in name and name.startswith("add_")]:
            setattr(sapien.ActorBuilder, name, lambda builder, *arguments, **options: builder)
        options = {"obs_mode": "state", "sim_backend": "physx_cpu", "render_backend": "none", "max_episode_steps": 6}
        super().__init__(gym.make("PickCube-v1", **options))


MANISKILL = {"pick": ManiSkill}

HOPPER = """
<mujoco><worldbody><geom type="plane" size="9 9 1"/>
  <body pos="0 0 0.32"><freejoint/><geom size="0.1"/>
    <body><joint name="hip" axis="0 1 0"/><geom type="capsule" size="0.03" fromto="0 0 0 0.1 0 -0.3"/></body>
  </body>
</worldbody><actuator><motor joint="hip" gear="5"/></actuator></mujoco>
"""


class Endless(Player):
    """A simulation without episodes. Ten steps count as one."""

    def __init__(self):
        self.generator, self.steps = np.random.default_rng(1), 0

    def advance(self):
        self.steps += 1
        return digest(self.step()), self.steps % 10 == 0

    def close(self):
        pass


class MujocoWarp(Endless):
    def __init__(self):
        import mujoco
        import mujoco_warp

        super().__init__()
        model = mujoco.MjModel.from_xml_string(HOPPER)
        self.model, self.data = mujoco_warp.put_model(model), mujoco_warp.make_data(model, nworld=2)

    def step(self):
        import mujoco_warp

        self.data.ctrl.assign(self.generator.uniform(-1, 1, (2, 1)).astype(np.float32))
        mujoco_warp.step(self.model, self.data)
        return self.data.qpos.numpy(), self.data.qvel.numpy()


class Newton(Endless):
    def __init__(self):
        import newton

        super().__init__()
        builder = newton.ModelBuilder()
        builder.add_mjcf(HOPPER)
        self.model = builder.finalize()
        self.solver, self.control = newton.solvers.SolverXPBD(self.model), self.model.control()
        self.now, self.next = self.model.state(), self.model.state()
        self.collisions = newton.CollisionPipeline(self.model)
        self.contacts = self.collisions.contacts()

    def step(self):
        self.control.joint_f.assign(self.generator.uniform(-1, 1, self.control.joint_f.shape).astype(np.float32))
        self.now.clear_forces()
        self.collisions.collide(self.now, self.contacts)
        self.solver.step(self.now, self.next, self.control, self.contacts, 0.005)
        self.now, self.next = self.next, self.now
        return self.now.body_q.numpy(), self.now.body_qd.numpy()


MUJOCO_WARP = {"hopper": MujocoWarp}
NEWTON = {"xpbd": Newton}


class Genesis(Endless):
    def __init__(self):
        import genesis

        super().__init__()
        if not genesis._initialized:
            genesis.init(backend=genesis.cpu, seed=1, logging_level="error")
        self.scene = genesis.Scene()
        self.scene.add_entity(genesis.morphs.Plane())
        self.box = self.scene.add_entity(genesis.morphs.Box(size=(0.2, 0.2, 0.2), pos=(0, 0, 0.11)))
        self.scene.build(n_envs=2)

    def step(self):
        self.box.control_dofs_force(self.generator.uniform(-9, 9, (2, 6)))
        self.scene.step()
        return self.box.get_qpos().numpy(), self.box.get_dofs_velocity().numpy()


GENESIS = {"box": Genesis}
