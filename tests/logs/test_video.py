"""Videos are decoded again and compared with their frames."""

import av
import numpy as np
import pytest
import torch

import savegame
from savegame.listeners import Logger
from savegame.listeners.logger import video
from tests.logs.support import events, series

# Four frames of odd size, each brighter than the last, in which the three channels differ.
FRAMES = np.broadcast_to(np.array([200, 100, 20]) + 10 * np.arange(4).reshape(4, 1, 1, 1), (4, 33, 47, 3)).astype("u1")


def decode(path):
    with av.open(str(path)) as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        return frames, container.streams.video[0].average_rate


@pytest.fixture
def live(tmp_path):
    logger = Logger(summary=False)
    with savegame.Checkpointer(tmp_path, {"w": np.zeros(1)}, listeners=[logger]) as ckpt:
        ckpt.resume()
        yield logger, ckpt


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        (FRAMES, FRAMES),
        (list(FRAMES), FRAMES),
        (FRAMES[None].transpose(0, 1, 4, 2, 3), FRAMES),
        (FRAMES / 255, FRAMES),
        (FRAMES.astype(np.float32), FRAMES),
        (FRAMES.astype(np.int64), FRAMES),
        (np.concatenate([FRAMES, FRAMES[..., :1]], -1), FRAMES),
        (FRAMES[..., 0], FRAMES[..., :1]),
        (torch.tensor(FRAMES).permute(0, 3, 1, 2), FRAMES),
        (list((torch.tensor(FRAMES) / 255).bfloat16().requires_grad_()), FRAMES),
    ],
    ids="array list batch unit floats ints alpha grey tensor tensors".split(),
)
def test_frames_of_all_layouts(tmp_path, live, frames, expected):
    logger, ckpt = live
    logger.log_video(frames, 7, fps=12.5)
    ckpt.close()
    assert series(tmp_path, "eval/video") == [(7, {"video": "videos/eval-video-step-000000007.mp4"})]
    decoded, rate = decode(tmp_path / "logs/videos/eval-video-step-000000007.mp4")
    assert (decoded.shape, rate) == ((4, 34, 48, 3), 12.5)
    assert np.abs(decoded[:, :33, :47].astype(int) - expected).max() <= 5


def test_the_frames_may_change_after_the_call(tmp_path, live):
    logger, ckpt = live
    frames = FRAMES.copy()
    for step in range(6):
        frames[:] = 40 * step
        logger.log_video(frames, step, "train")
    ckpt.close()
    means = [decode(path)[0].mean() for path in sorted(tmp_path.glob("logs/videos/train-*"))]
    assert means == pytest.approx([40 * step for step in range(6)], abs=3)


def test_an_mp4_is_copied_and_names_stay_in_the_folder(tmp_path, live):
    logger, ckpt = live
    video.write(FRAMES, tmp_path / "own.mp4", 30)
    names = ["../../up", "______up", "Front", "front", "é" * 300]
    for name in names:
        logger.log_video(tmp_path / "own.mp4", 1, name=name)
    ckpt.close()
    copies = list(tmp_path.glob("logs/videos/*"))
    assert len({path.name.lower() for path in copies}) == len(names)
    assert {path.read_bytes() for path in copies} == {(tmp_path / "own.mp4").read_bytes()}


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        ([], {}, "frames must be"),
        ([None, None], {}, "rgb_array"),
        (None, {}, "frames must be"),
        (FRAMES[0], {}, r"not uint8 of shape \(33, 47, 3\)"),
        (np.zeros((2, 5, 6, 7)), {}, "1, 3 or 4 channels"),
        ([FRAMES[0], FRAMES[0, :8]], {}, "images of one size"),
        (FRAMES, {"fps": 0}, "fps must be"),
        (FRAMES, {"name": ""}, "name must be"),
        (__file__, {}, "not an mp4"),
    ],
)
def test_bad_videos_are_refused(live, frames, options, message):
    with pytest.raises(ValueError, match=message):
        live[0].log_video(frames, 1, **options)


def test_a_failed_encoding_is_an_alert_and_leaves_no_file(tmp_path, live, monkeypatch):
    def fail(frames, path, fps):
        path.write_bytes(b"half")
        raise OSError("no space")

    monkeypatch.setattr(video, "_encode", fail)
    live[0].log_video(FRAMES, 1)
    live[1].close()
    assert [alert["kind"] for alert in events(tmp_path, "alert")] == ["video"]
    assert not list((tmp_path / "logs/videos").iterdir())
