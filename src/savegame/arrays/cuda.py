"""The backend for CUDA: copies within the device, fingerprints, and a way out that leaves training alone."""

from __future__ import annotations

import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from savegame.arrays import fingerprint, memory
from savegame.arrays.cuda_runtime import Runtime
from savegame.arrays.leaf import BLOCK_BYTES, Leaf, blocks
from savegame.arrays.torch_devices import import_torch
from savegame.errors import SaveFailedError

log = logging.getLogger("savegame")

READ_TIMEOUT_SECONDS = 120.0
_WINDOWS = 2  # one fills while the other is emptied
_BUS_BYTES_PER_SECOND = 25e9  # the first look at a copy comes when it should be done: each look takes the GIL
_POLL_SECONDS = 0.0002
_OWN_LAUNCH_FROM_BYTES = 1 << 20  # smaller tensors are joined, and fingerprinted together
_MOST_JOINED_BYTES = 64 << 20
_SEGMENT_BYTES = 20 << 20  # torch may take so much more from the driver than it is asked for
_LEFT_FREE = 16  # one part in so many of the device's memory is never taken


_devices: dict[str, CudaDevice] = {}
_making = threading.Lock()  # the threads of a restore all ask at once


def device(name: str) -> CudaDevice | None:
    """Return the one `CudaDevice` of this name, such as "cuda:0", or None for any other type of device."""
    if name not in _devices and name.startswith("cuda"):
        with _making:
            _devices[name] = _devices.get(name) or CudaDevice(name, Runtime(name))
    return _devices.get(name)


class _PinnedWindow:
    """Pinned memory for one copy, and a flag that a second copy sets behind it."""

    def __init__(self, runtime: Runtime) -> None:
        self.data, self.flag = runtime.pinned(memory.SCRATCH_BYTES), runtime.pinned(1)
        self.data_view, self.flag_view = self.data.numpy(), self.flag.numpy()


class CudaDevice:
    """A `SlabDevice`, whose docstrings hold here."""

    def __init__(self, name: str, runtime: Runtime) -> None:
        self.name = name
        self._runtime = runtime
        self._torch = import_torch()
        self._lender = memory.BufferLender(self.pin)
        self._windows: queue.SimpleQueue[_PinnedWindow] = queue.SimpleQueue()
        self._one: Any = None
        self._fill_prints: Callable[[Any, Any], None] = fingerprint.with_torch
        self._verdicts: dict[str, bool] = {}  # of the self-tests
        self._is_stuck = False

    def can_fingerprint(self) -> bool:
        return self._passes("Fingerprints", self._test_fingerprints, "Saves copy all its tensors")

    def can_stage(self) -> bool:
        return not self._is_stuck and self._passes("Snapshots", self._test_copies, "Saves copy to the host")

    def _passes(self, name: str, test: Callable[[], None], otherwise: str) -> bool:
        """Run a self-test once, and return True if it has passed. `otherwise` tells the user what a failure costs."""
        if name not in self._verdicts:
            self._verdicts[name] = False
            try:
                with self._torch.inference_mode(False):
                    test()
                self._verdicts[name] = True
            except Exception as error:
                log.warning("%s on %s failed their self-test (%s). %s.", name, self.name, error, otherwise)
        return self._verdicts[name]

    def _sample(self) -> tuple[np.ndarray, Any]:
        """Return the same noise on the host and on the device."""
        host = np.random.default_rng(0).integers(0, 256, 5 * BLOCK_BYTES + 64, np.uint8)
        return host, self._runtime.empty(host.size).copy_(self._torch.from_numpy(host))

    def _test_copies(self) -> None:
        torch, runtime, (host, source) = self._torch, self._runtime, self._sample()
        runtime.open_side_stream()
        for _ in range(_WINDOWS):
            self._windows.put(_PinnedWindow(runtime))
        self._one, target, found = runtime.empty(1).fill_(1), runtime.slab(host.size), np.empty_like(host)
        try:
            turned = source[64:].view(torch.int32).view(64, -1).T
            self.copy([target[:64], target[64:].view(torch.int32).view(turned.shape)], [source[:64], turned])
            runtime.synchronize()
            self.read(target, 0, found)
        finally:
            self.free(target)
        if found.tobytes() != host[:64].tobytes() + host[64:].view(np.int32).reshape(64, -1).T.tobytes():
            raise RuntimeError("a copy came back changed")

    def _test_fingerprints(self) -> None:
        torch, (host, source) = self._torch, self._sample()
        expected = torch.empty(6, dtype=torch.int64, device="cpu")
        fingerprint.with_torch(torch.from_numpy(host).view(torch.int64), expected)
        try:
            self._adopt(fingerprint.with_triton, source, expected)
        except Exception as error:  # no Triton, no C compiler for it, or a GPU that it does not know
            log.info("Fingerprints on %s use plain torch, which is slower than Triton: %s", self.name, error)
            self._adopt(fingerprint.with_torch, source, expected)

    def _adopt(self, fill: Callable[[Any, Any], None], source: Any, expected: Any) -> None:
        """Make fingerprints with `fill` from now on, and raise if it gets that of `source` wrong."""
        self._fill_prints = fill
        if not self._torch.equal(self._prints([source]).cpu(), expected):
            raise RuntimeError("a fingerprint came out wrong")

    def scratch(self) -> AbstractContextManager[np.ndarray]:
        return self._lender()

    def pin(self, buffer: np.ndarray) -> Callable[[], object]:
        memory.keep_from_forks(buffer)
        if not self._runtime.register(buffer.ctypes.data, buffer.size):
            return lambda: None
        process = os.getpid()

        def unpin() -> None:  # holds the memory, which must outlive its registration
            if os.getpid() == process:
                self._runtime.unregister(buffer.ctypes.data)

        return unpin

    def spare_bytes(self) -> int:
        return max(0, self._unneeded_bytes() - self._runtime.free_and_total()[1] // _LEFT_FREE)

    def _unneeded_bytes(self) -> int:
        return self._runtime.free_and_total()[0] - self._runtime.below_peak()

    def allocate(self, nbytes: int) -> Any:
        try:
            with self._torch.inference_mode(False):
                return self._runtime.slab(nbytes)
        except MemoryError:
            return None

    def free(self, memory: Any) -> None:
        if not self._is_stuck:  # or a copy may yet read it
            self._runtime.free(memory)

    def twin(self, memory: Any, offset: int, like: Leaf, shape: Sequence[int]) -> Any:
        return _as_integers(memory[offset : offset + math.prod(shape) * like.itemsize], like.value).view(tuple(shape))

    def pieces(self, leaf: Leaf, start: int, stop: int) -> list[Any]:
        whole = leaf.value.detach()
        return [whole[index] for index in blocks(leaf.shape, start // leaf.itemsize, stop // leaf.itemsize)]

    def copy(self, twins: list[Any], sources: list[Any]) -> None:
        # torch launches one kernel for a batch only if all its tensors are dense and of one dtype.
        batches: dict[Any, tuple[list[Any], list[Any]]] = {}
        with self._torch.no_grad():
            for twin, source in zip(twins, sources, strict=True):
                if source.is_conj() or source.is_neg():  # the batched kernel would copy the raw elements
                    source = source.resolve_conj().resolve_neg()
                source = _as_integers(source.detach(), source)
                batch = batches.setdefault((source.dtype, source.is_contiguous()), ([], []))
                batch[0].append(twin)
                batch[1].append(source)
            for batch in batches.values():
                self._runtime.copy_all(*batch)

    def read(self, memory: Any, offset: int, out: np.ndarray) -> None:
        window = self._windows.get()
        try:
            for start in range(0, out.size, window.data_view.size):
                chunk = out[start : start + window.data_view.size]
                self._through(window, memory[offset + start : offset + start + chunk.size])
                chunk[:] = window.data_view[: chunk.size]
        finally:
            self._windows.put(window)

    def _through(self, window: _PinnedWindow, source: Any) -> None:
        """Copy device memory into the window, and wait for it.

        This watches the flag, since waiting for CUDA on this thread would break a graph capture on another.
        """
        if self._is_stuck:  # that copy may yet set the flag
            raise SaveFailedError(f"An earlier copy from {self.name} has not finished.")
        window.flag_view[0] = 0
        self._runtime.copy_aside((window.data[: len(source)], source), (window.flag, self._one))
        deadline = time.monotonic() + READ_TIMEOUT_SECONDS
        self._runtime.pause(len(source) / _BUS_BYTES_PER_SECOND)
        while not window.flag_view[0]:
            if time.monotonic() > deadline:
                self._is_stuck = True
                raise SaveFailedError(f"A copy from {self.name} took over {READ_TIMEOUT_SECONDS:g} s.")
            self._runtime.pause(_POLL_SECONDS)

    def is_contiguous(self, leaf: Leaf) -> bool:
        return bool(leaf.value.is_contiguous())

    def fingerprint(self, leaves: Sequence[Leaf]) -> Any:
        torch = self._torch
        if any(leaf.is_read_only() for leaf in leaves):  # its values are not its memory
            return None
        whole: list[Any] = []
        others: list[Any] = []
        for tensor in (leaf.value.detach() for leaf in leaves if leaf.nbytes):
            (whole if _is_words(tensor) and tensor.nbytes >= _OWN_LAUNCH_FROM_BYTES else others).append(tensor)
        if not (whole or others) or sum(tensor.nbytes for tensor in others) > _MOST_JOINED_BYTES:
            return None
        if 8 * sum(leaf.nbytes for leaf in leaves) // BLOCK_BYTES + _SEGMENT_BYTES > self._unneeded_bytes():
            return None  # they are kept until the next save, so training would lack that memory
        try:
            pieces = [_bytes_of(tensor) for tensor in whole]
            # Blocks are whole words. The last block of an array with bytes to spare is copied, and padded.
            for number, piece in enumerate(pieces):
                if len(piece) % 8:
                    cut = len(piece) - len(piece) % BLOCK_BYTES
                    pieces[number] = piece[:cut]
                    others.append(piece[cut:])
            if others:
                joined = [_bytes_of(tensor.contiguous()) for tensor in others]
                pieces.append(torch.cat([*joined, joined[0].new_zeros(-sum(map(len, joined)) % 8)]))
            return self._prints(pieces)
        except torch.cuda.OutOfMemoryError:
            return None

    def _prints(self, pieces: list[Any]) -> Any:
        counts = [-(-len(piece) // BLOCK_BYTES) for piece in pieces]
        prints = self._runtime.empty(8 * sum(counts)).view(self._torch.int64)
        with self._runtime.selected():
            for piece, out in zip(pieces, prints.split(counts), strict=True):
                self._fill_prints(piece.view(self._torch.int64), out)
        return prints

    def changed_blocks(self, before: Any, after: Any) -> np.ndarray:
        differs = self._torch.nn.functional.pad(before != after, (1, 1))
        edges: np.ndarray = (differs[1:] != differs[:-1]).nonzero().cpu().numpy()
        return edges.reshape(-1, 2)


def _as_integers(tensor: Any, like: Any) -> Any:
    """View a tensor as integers that are as wide as the elements of `like`.

    The batched kernel lacks some dtypes, and sends narrow floats through float32, which changes a NaN's bits.
    """
    torch = import_torch()
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(like.itemsize, like.dtype))


def _is_words(tensor: Any) -> bool:
    """Return True if the tensor's memory can be viewed as 64-bit words without a copy."""
    return bool(tensor.is_contiguous() and tensor.storage_offset() * tensor.itemsize % 8 == tensor.data_ptr() % 8 == 0)


def _bytes_of(tensor: Any) -> Any:
    """View a contiguous tensor as bytes. One with a single element may have any stride, which `view` would refuse."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(import_torch().uint8)
