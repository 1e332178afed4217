"""The Atari emulator, with the one thing that its own state leaves out: the action that a sticky frame repeats.

ALE has no way to read that action. Each frame draws two numbers from a Mersenne Twister that is in the state, and
repeats the action if the first is below the probability. So the generator tells which frames did and will stick.
"""

from __future__ import annotations

import re
import sys
from collections import deque
from typing import Any

import numpy as np

_WORDS, _SHIFT = 624, 397
_REMEMBERED = 128  # frames; `_earlier_words` reaches back 198
_GENERATOR = re.compile(rb"\d+(?: \d+){623,624}")
_NOOP = (0, 1.0)
_BOOT_FRAMES = 8
_FRAME_CYCLES = 50_000  # a frame takes about 20,000; ALE breaks one off after 25,000 instructions

Press = tuple[int, float]  # an action and its strength


class Recorder:
    """Stands in for an env's `ale` from the first capture on, and remembers the last actions asked for."""

    def __init__(self, ale: Any, *, analogue: bool = False) -> None:
        self.ale = ale
        self.analogue = analogue  # the env takes continuous actions, which no trial could find
        self.begin(None)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "ale"), name)

    def begin(self, held: Press | None) -> None:
        self.held = held  # before the first of `asked`
        self.asked: deque[tuple[Any, float]] = deque(maxlen=_REMEMBERED)
        self.frame = self.ale.getFrameNumber()  # where the emulator is, unless someone went round this object

    def act(self, action: Any, *strength: float, **named: float) -> Any:
        ale = self.ale
        if ale.getFrameNumber() != self.frame:
            self.begin(None)
        reward = ale.act(action, *strength, **named)
        self.asked.append((action, strength[0] if strength else named.get("paddle_strength", 1.0)))
        self.frame = ale.getFrameNumber()
        return reward

    def restoreState(self, state: Any) -> None:
        self.ale.restoreState(state)
        self.begin(None)

    def reset_game(self) -> None:
        self.ale.reset_game()
        self.begin(_NOOP)


def emulator(value: Any) -> Any:
    return value.ale if isinstance(value, Recorder) else value


def watch(env: Any) -> None:
    ale = vars(env).get("ale")
    if ale is not None and not isinstance(ale, Recorder) and ale.getFloat("repeat_action_probability") > 0:
        env.ale = Recorder(ale, analogue=bool(vars(env).get("continuous")))


def _serialized(state: Any) -> bytes:
    try:
        return bytes(state.serialize())
    except UnicodeDecodeError:  # ALE 0.8 tries to return text
        return bytes(state.__getstate__()[0])


def _earlier_words(words: Any) -> Any:
    """Return the end of the generator's block before this one.

    Only its last 396 words can be had from this block alone.
    """
    mixed = words[_WORDS - _SHIFT :] ^ words[:_SHIFT]
    odd = mixed >> np.uint32(31)
    joined = (mixed ^ (odd * np.uint32(0x9908B0DF))) << np.uint32(1) | odd
    return (joined[1:] & np.uint32(0x80000000)) | (joined[:-1] & np.uint32(0x7FFFFFFF))


def _tempered(words: Any) -> Any:
    words = words ^ (words >> np.uint32(11))
    words = words ^ ((words << np.uint32(7)) & np.uint32(0x9D2C5680))
    words = words ^ ((words << np.uint32(15)) & np.uint32(0xEFC60000))
    return words ^ (words >> np.uint32(18))


def _stickiness(serialized: bytes, probability: float) -> tuple[Any, int] | None:
    """Return whether each of the last frames stuck, latest first, and how many of the next ones will."""
    found = _GENERATOR.findall(serialized)  # the console's own generator comes first
    if not found:
        return None
    numbers = np.array(found[-1].split(), np.int64)
    words, position = numbers[:_WORDS].astype(np.uint32), int(numbers[_WORDS]) if len(numbers) > _WORDS else _WORDS
    past = _tempered(np.concatenate([_earlier_words(words), words[:position]]))[-2::-2]
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": position}}
    ahead = 0
    while twister.random_raw(2)[0] / 2**32 < probability:
        ahead += 1
    return past / 2**32 < probability, ahead


def _recall(recorder: Any, stuck: Any) -> Press | None:
    if not isinstance(recorder, Recorder) or recorder.frame != recorder.ale.getFrameNumber():
        return None
    for (action, strength), repeated in zip(reversed(recorder.asked), stuck, strict=False):
        if not repeated:
            return int(getattr(action, "value", action)), float(strength)
    return recorder.held if len(recorder.asked) < _REMEMBERED else None


def _act(ale: Any, press: Press, frames: int) -> None:
    for _ in range(frames):
        ale.act(*press) if press[1] != 1 else ale.act(press[0])


def _hold(ale: Any, state: Any, press: Press, ahead: int) -> None:
    """Go to `state` with `press` as the action to repeat: the first frame that does not stick takes it."""
    ale.restoreState(state)
    if (frames := ale.getEpisodeFrameNumber()) <= _BOOT_FRAMES:
        # Q*bert is in the middle of a frame while it starts up. The state omits that too, so it is played again.
        _act(ale, press, ahead)
        ale.reset_game()
        _act(ale, press, frames)
    else:
        _act(ale, press, ahead + 1)
    ale.restoreState(state)


def _find_by_trial(ale: Any, state: Any, ahead: int) -> Press | None:
    """Find an action that does what the held one does, for frames that were played before there was a Recorder."""

    def outcome() -> bytes:
        _act(ale, _NOOP, ahead)
        return _serialized(ale.cloneState(include_rng=True))

    wanted = outcome()
    for action in range(18):
        _hold(ale, state, (action, 1.0), ahead)
        if outcome() == wanted:
            _hold(ale, state, (action, 1.0), ahead)
            return action, 1.0
    _hold(ale, state, _NOOP, ahead)
    return None


def capture(value: Any) -> tuple[dict[str, Any], str | None]:
    ale = emulator(value)
    state = ale.cloneState(include_rng=True)
    serialized = _serialized(state)
    saved = {"emulator": np.frombuffer(bytearray(serialized), np.uint8), "held": _NOOP}
    for setting in ("color_averaging", "sound_obs"):
        if ale.getBool(setting):
            return saved, f"uses {setting}, which depends on more than the emulator's state"
    cycles = int.from_bytes(serialized.partition(b"System")[2][:4], "little")
    if cycles > _FRAME_CYCLES and ale.getEpisodeFrameNumber() > _BOOT_FRAMES and not ale.game_over():
        return saved, "may be in the middle of a frame"
    probability = ale.getFloat("repeat_action_probability")
    if not 0 < probability < 1 or not ale.getEpisodeFrameNumber():
        return saved, None
    sticky = _stickiness(serialized, probability) if ale.getInt("frame_skip") <= 1 else None
    if sticky is None:
        return saved, "has sticky actions in a form that cannot be followed"
    stuck, ahead = sticky
    if not ahead or ale.game_over():
        return saved, None
    held = _recall(value, stuck)
    if held is None and not (isinstance(value, Recorder) and value.analogue):
        held = _find_by_trial(ale, state, ahead)
        if isinstance(value, Recorder):
            value.begin(held)
    if held is None:
        return saved, "is about to repeat an action from before it was first captured"
    return {**saved, "held": held}, None


def restore(value: Any, saved: dict[str, Any]) -> None:
    ale, serialized, held = emulator(value), saved["emulator"].tobytes(), tuple(saved["held"])
    state = sys.modules["ale_py"].ALEState(serialized)
    probability = ale.getFloat("repeat_action_probability")
    sticky = _stickiness(serialized, probability) if 0 < probability < 1 else None
    _hold(ale, state, held, sticky[1] if sticky else 0)
    if isinstance(value, Recorder):
        value.begin(held)
