import ale_py
import gymnasium as gym
import numpy as np
import pytest

import savegame
from savegame.state.kinds.envs import atari
from savegame.state.remote import ItemKeeper
from tests.envs.harness import OLD, assert_exact, play, resumed, start
from tests.envs.standard import short, stack, wrapped

pytestmark = pytest.mark.filterwarnings("ignore")
GAME = "Tetris" if OLD else "Breakout"  # ale-py 0.8 comes with no other


def raw(game=GAME, steps=30, **options):
    return short(f"ALE/{game}-v5", steps, **{"frameskip": 1, "obs_type": "grayscale", **options})


GAMES = {"sticky": raw(steps=100, repeat_action_probability=0.7)}
if not OLD:
    GAMES |= {
        "preprocessed": wrapped(raw("Pong", 300), lambda env: gym.wrappers.AtariPreprocessing(env, 5, 2), stack),
        "starts in mid-frame": raw("Qbert", 100, frameskip=(1, 3)),
        "analogue": raw(steps=100, continuous=True, repeat_action_probability=0.7),
    }


@pytest.mark.slow_on_floor
@pytest.mark.floor
def test_continues_byte_for_byte_in_a_new_process(tmp_path):
    assert_exact("tests.envs.test_atari", "GAMES", tmp_path, also=(20,))


@pytest.mark.floor
@pytest.mark.parametrize("watched", [True, False], ids=["recorded", "found by trial"])
def test_the_sticky_action_is_right_at_every_frame(watched):
    """A generator block lasts 312 frames, so some captures look back into the one before."""
    make = raw(GAME if OLD else "Boxing", 10_000, obs_type="ram", repeat_action_probability=0.8)
    straight, env, other = start(make(), 1), start(make(), 1), start(make(), 2)
    expected, held = play(straight, 340), set()
    atari.watch(env.unwrapped)
    assert play(env, 302) == expected[:302]
    for index in range(302, 324):
        if not watched:
            env.unwrapped.ale = atari.emulator(env.unwrapped.ale)
        part = ItemKeeper("env").take(env)
        held.add(atari.capture(env.unwrapped.ale)[0]["held"])
        ItemKeeper("env").put(other, part)
        assert not part.item.gaps
        assert play(other, 10) == expected[index : index + 10]
        assert play(env, 1) == [expected[index]]
    assert len(held) > 2


def test_a_capture_leaves_the_screen_alone(tmp_path):
    env = start(raw("Boxing", 100, repeat_action_probability=0.9)(), 1)
    with savegame.Checkpointer(tmp_path, {"env": env}) as ckpt:
        for step in range(ckpt.resume(), 30):
            play(env, 1)
            screen = env.unwrapped.ale.getScreenRGB()
            ckpt.save(step + 1)
            assert np.array_equal(env.unwrapped.ale.getScreenRGB(), screen)


def test_another_game_is_refused(tmp_path):
    with pytest.raises(savegame.StateMismatchError, match=r"saved AtariEnv\(breakout.* live AtariEnv\(pong"):
        resumed(tmp_path, start(raw()(), 1), raw("Pong")())


def test_a_native_vector_env_that_was_never_called_is_inexact(tmp_path):
    saved, live = (ale_py.vector_env.AtariVectorEnv("pong", 1, num_threads=1) for _ in range(2))
    assert "has had no call in the loop" in resumed(tmp_path, saved, live).inexact[0]


def test_sound_is_inexact(tmp_path):
    assert "sound_obs" in resumed(tmp_path, raw(sound_obs=True)(), raw(sound_obs=True)()).inexact[0]
