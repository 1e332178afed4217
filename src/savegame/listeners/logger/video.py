"""Frames to an mp4 that a browser plays."""

from __future__ import annotations

import re
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from savegame.store import durable

_CHANNELS = (1, 3, 4)
_X264_OPTIONS = {"preset": "veryfast", "crf": "23"}  # any other encoder of H.264 ignores them


def file_name(mode: str, name: str, step: int) -> str:
    stem = re.sub(r"[^a-z0-9_-]", "_", name)[:60]
    if stem != name:
        stem += "-" + xxhash.xxh32_hexdigest(name.encode(errors="surrogatepass"))
    return f"{mode}-{stem}-step-{step:09d}.mp4"


def _host(frames: Any) -> Any:
    if not hasattr(frames, "detach"):
        return frames
    frames = frames.detach().cpu()
    return (frames.float() if frames.is_floating_point() else frames).numpy()


def copy_frames(frames: Any) -> np.ndarray:
    """Return a copy as bytes of shape (time, height, width, channels), since the caller may draw over its own."""
    try:
        source = _host(frames)
        video = np.array(source if isinstance(source, np.ndarray) else [_host(frame) for frame in source])
    except (TypeError, ValueError) as error:
        raise ValueError(f"frames must be an array or a list of images of one size: {error}") from None
    given = video.shape
    if video.ndim == 5 and len(video) == 1:
        video = video[0]
    if video.ndim == 3 and video.shape[-1] not in _CHANNELS:
        video = video[..., None]
    elif video.ndim == 4 and video.shape[-1] not in _CHANNELS:
        video = video.transpose(0, 2, 3, 1)
    if video.ndim != 4 or video.shape[-1] not in _CHANNELS or not video.size or video.dtype.kind not in "buif":
        raise ValueError(
            "frames must be numbers of shape (time, height, width[, channels]) or (time, channels, height, width), "
            f"with 1, 3 or 4 channels, not {video.dtype} of shape {given}. "
            'A Gymnasium env gives frames with render_mode="rgb_array".'
        )
    if video.dtype == np.uint8:
        return video
    if video.dtype.kind in "bf":
        video = np.nan_to_num(video.astype(np.float32, copy=False), copy=False)
        video = np.rint(video * 255 if video.max() < 2 else video)  # from 0 to 1, give or take a resampling's overshoot
    return np.asarray(video.clip(0, 255), np.uint8)


def write(source: np.ndarray | bytes, path: Path, fps: float) -> None:
    """Encode frames, or store an mp4's bytes. The file appears whole or not at all."""
    durable.make_directory(path.parent)
    if isinstance(source, bytes):
        return durable.replace_file(path, source)
    temporary = durable.hidden_sibling(path, "writing")
    try:
        _encode(source, temporary, fps)
        with temporary.open("r+b") as file:
            durable.sync_file(file.fileno(), path)
        durable.rename(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    durable.sync_directory(path.parent)


def _encode(video: np.ndarray, path: Path, fps: float) -> None:
    import av

    height, width = video.shape[1:3]
    padding = ((0, height % 2), (0, width % 2), (0, 0))  # the colour planes have half the size
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("h264", rate=Fraction(fps).limit_denominator(1001), options=_X264_OPTIONS)
        stream.height, stream.width, stream.pix_fmt = height + height % 2, width + width % 2, "yuv420p"
        stream.codec_context.thread_count = 1  # the other cores are the training's
        for image in video:
            rgb = np.pad(np.broadcast_to(image[..., :3], (height, width, 3)), padding, "edge")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")))
        container.mux(stream.encode())
