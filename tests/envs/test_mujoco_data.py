"""What the last step left in MuJoCo's data, which a loop may read before the next one."""

import numpy as np
import pytest

import savegame
from tests.envs.harness import resumed

pytestmark = pytest.mark.floor

WORLD = """<mujoco><option %s>%s</option><worldbody><geom type="plane" size="2 2 .1"/>
<body pos="0 0 .11"><freejoint/><geom type="box" size=".1 .1 .1"/></body>
<body pos="1 0 1.5" euler="10 20 0"><freejoint/><geom type="box" size=".1 .1 .1"/></body>
<body pos="-1 0 1"><joint axis="0 1 0" range="-5 5" limited="true"/><geom pos=".2 0 0" size=".1"/></body>
</worldbody></mujoco>"""


def readings(mujoco, model, data):
    forces = np.zeros((data.ncon, 6))
    for number, force in enumerate(forces):
        mujoco.mj_contactForce(model, data, number, force)
    arrays = forces, data.contact.dist, data.contact.frame, data.efc_force, data.efc_type, data.qpos, data.qvel
    return data.ncon, getattr(data, "nl", 0), data.nefc, *(one.tobytes() for one in arrays)


@pytest.mark.parametrize("options", ["", 'solver="PGS" cone="elliptic"', 'jacobian="sparse" solver="CG"', "sleep"])
@pytest.mark.parametrize(("saved_at", "live_at"), [(275, 0), (2, 400), (400, 280)])
def test_contacts_are_as_the_last_step_left_them(tmp_path, options, saved_at, live_at):
    import mujoco

    flag = '<flag sleep="enable"/>' if hasattr(mujoco.mjtEnableBit, "mjENBL_SLEEP") else ""
    model = mujoco.MjModel.from_xml_string(WORLD % (("", flag) if options == "sleep" else (options, "")))
    saved, live = mujoco.MjData(model), mujoco.MjData(model)
    for data, steps in ((saved, saved_at), (live, live_at)):
        for _ in range(steps):
            mujoco.mj_step(model, data)
    assert resumed(tmp_path, {"data": saved}, {"data": live}).exact
    for advance in [mujoco.mj_step2, *[mujoco.mj_step] * 300]:  # the first goes on from the constraints as they are
        assert readings(mujoco, model, live) == readings(mujoco, model, saved)
        advance(model, saved), advance(model, live)


def test_an_accessor_that_the_loop_chose_is_a_gap(tmp_path):
    import mujoco

    for step in (1, 2):
        data = mujoco.MjData(mujoco.MjModel.from_xml_string(WORLD % ("", "")))
        task = type("Task", (), {})()
        task.data, task.hand, task.goal = data, data.body(1), data.body(2)
        with savegame.Checkpointer(tmp_path, {"task": task}, every=None) as ckpt:
            ckpt.resume()
            task.goal = data.body(3)
            ckpt.save(step)
    assert [gap.path for gap in ckpt.resumed.gaps] == ["task.goal"]


def test_a_view_that_the_loop_took_of_the_data_is_one_again(tmp_path):
    import mujoco

    model = mujoco.MjModel.from_xml_string(WORLD % ("", ""))
    saved, live = ({"data": mujoco.MjData(model), "obs": np.zeros(3), "body": None} for _ in range(2))
    with savegame.Checkpointer(tmp_path, {"loop": saved}, every=None) as ckpt:
        ckpt.resume()
        mujoco.mj_step(model, saved["data"])
        saved.update(obs=saved["data"].qvel[6:9], body=saved["data"].body(2).xpos)
        ckpt.save(1)
    with savegame.Checkpointer(tmp_path, {"loop": live}, every=None) as ckpt:
        ckpt.resume()
    assert ckpt.resumed.exact
    for loop in (saved, live, saved, live):
        mujoco.mj_step(model, loop["data"])
    assert [live[name].tolist() for name in ("obs", "body")] == [saved[name].tolist() for name in ("obs", "body")]
