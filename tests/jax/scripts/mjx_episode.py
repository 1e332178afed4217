"""One episode of a body that is pushed along the floor, so that the solver starts warm from the step before."""

import sys

import jax
import mujoco
from mujoco import mjx

import savegame

WORLD = """
<mujoco>
  <option iterations="2" ls_iterations="2"/>
  <worldbody>
    <geom type="plane" size="5 5 1"/>
    <body pos="0 0 0.1">
      <joint name="forward" type="slide" axis="1 0 0"/> <joint type="slide" axis="0 0 1"/> <joint axis="0 1 0"/>
      <geom size="0.1"/>
    </body>
  </worldbody>
  <actuator><general joint="forward" dyntype="filter" dynprm="0.05" gainprm="30"/></actuator>
</mujoco>
"""
model = mjx.put_model(mujoco.MjModel.from_xml_string(WORLD))


@jax.jit
def train(data, key):
    key, push = jax.random.split(key)
    return mjx.step(model, data.replace(ctrl=jax.random.normal(push, (1,)))), key


class Episode:
    def __init__(self):
        self.data, self.key, self.path = mjx.make_data(model), jax.random.PRNGKey(0), []

    def advance(self):
        self.data, self.key = train(self.data, self.key)
        self.path.append(self.data.qpos)


episode = Episode()
with savegame.Checkpointer(sys.argv[1], {"episode": episode}, every=10, total=40) as ckpt:
    for step in range(ckpt.resume(), 40):
        episode.advance()
        ckpt.step(step + 1)
assert episode.data.qacc_warmstart.any() and episode.data.qfrc_constraint.any()
print(ckpt.resumed, file=sys.stderr)
