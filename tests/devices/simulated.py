"""A CUDA device played by the CPU, on which queued work happens only when something waits for it.

Code that forgets a wait reads stale bytes here every time, and not only when it loses a race. What CUDA forbids
beside a graph capture, on any thread but the training thread, is recorded in `faults`.
"""

import itertools
import threading
import weakref
from contextlib import nullcontext

import torch

from savegame.arrays import cuda, fingerprint, torch_devices
from savegame.snapshot import staging

NAME = "cuda:0"
_COPIED_AS_THEY_ARE = (torch.uint8, torch.int16, torch.int32, torch.int64, torch.complex128)


class Device:
    def __init__(self, monkeypatch):
        self.total = 1 << 30
        self.used_by_others = 0
        self.peak_gap = 0
        self.refuses_to_pin = False
        self.hangs = False
        self.garbles = False
        self.faults = []
        self.slabs = {}  # the size of each, by address
        self.most_in_slabs = 0
        self.batches = 0
        self.bytes_to_host = {"stall": 0, "background": 0}
        self.pinned_ranges = {}
        self.unpinned_uploads = 0
        self._storages = {}
        self._allocated = []
        self._queued = []
        self._aside = []
        self._lock = threading.RLock()
        self._trainer = threading.current_thread()
        self.backend = cuda.CudaDevice(NAME, self)
        monkeypatch.setattr(cuda, "device", {NAME: self.backend}.get)
        monkeypatch.setattr(torch_devices, "name_of", lambda tensor: NAME if self.holds(tensor) else "cpu")
        monkeypatch.setattr(torch_devices, "copy", self._copy)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda index: self.synchronize())
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "simulated")
        monkeypatch.setattr(torch.cuda, "get_rng_state_all", list)
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: True, raising=False)
        monkeypatch.setattr(fingerprint, "with_triton", _no_triton)

    def put(self, tensor):
        """From now on this tensor and its views are on the device."""
        self._storages[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._storages

    def launch(self, work):
        self._queued.append(work)

    def keep_all(self):
        self._kept = [storage() for storage in self._allocated]
        self.faults = [fault for fault in self.faults if not fault.startswith("free")]

    def allocated(self):
        cached = sum(storage().nbytes() for storage in self._allocated if storage() is not None)
        return cached + sum(self.slabs.values())

    def _on_training_thread(self, call):
        if threading.current_thread() is not self._trainer:
            self.faults.append(f"{call} on {threading.current_thread().name}")

    def _copy(self, target, source, *, wait):
        if self.holds(target):
            ranges = self.pinned_ranges.items()
            self.unpinned_uploads += not any(start <= source.data_ptr() < start + size for start, size in ranges)
        else:
            self.bytes_to_host["stall"] += source.nbytes
        if wait:
            target.copy_(source)  # on this thread's stream, which waits for no other
        else:
            self.launch(lambda: target.copy_(source))

    # What follows is the interface of `Runtime`.
    def selected(self):
        return nullcontext()

    def empty(self, nbytes):
        self._on_training_thread("empty")
        if nbytes > self.free_and_total()[0]:
            raise torch.cuda.OutOfMemoryError
        tensor = torch.full((nbytes,), 0xAB, dtype=torch.uint8)
        self._allocated.append(weakref.ref(tensor.untyped_storage()))
        weakref.finalize(tensor.untyped_storage(), self._on_training_thread, "free").atexit = False
        return tensor

    def open_side_stream(self):
        self._on_training_thread("open_side_stream")

    def slab(self, nbytes):
        self._on_training_thread("slab")
        if nbytes > self.free_and_total()[0]:
            raise MemoryError
        tensor = torch.full((nbytes,), 0xAB, dtype=torch.uint8)
        self.slabs[tensor.data_ptr()] = nbytes
        self.most_in_slabs = max(self.most_in_slabs, sum(self.slabs.values()))
        return tensor

    def free(self, slab):
        self._on_training_thread("free")
        del self.slabs[slab.data_ptr()]
        slab.fill_(0xCD)

    def pinned(self, nbytes):
        self._on_training_thread("pinned")
        return torch.empty(nbytes, dtype=torch.uint8)

    def copy_all(self, targets, sources):
        """CUDA's batched kernel lacks some dtypes, and converts narrow floats."""
        self.batches += 1
        self.faults += (f"a batch of {one.dtype}" for one in sources if one.dtype not in _COPIED_AS_THEY_ARE)
        self.launch(lambda: torch._foreach_copy_(targets, sources))

    def copy_aside(self, *pairs):
        with self._lock:
            self._aside += pairs

    def pause(self, seconds):
        """Lets one copy on the side stream finish."""
        with self._lock:
            if self._aside and not self.hangs:
                target, source = self._aside.pop(0)
                target.copy_(source.flip(0) if self.garbles else source)
                self.bytes_to_host["background"] += source.nbytes

    def synchronize(self):
        self._on_training_thread("synchronize")
        with torch.inference_mode():
            while self._queued:
                self._queued.pop(0)()

    def free_and_total(self):
        return self.total - self.used_by_others - self.allocated(), self.total

    def below_peak(self):
        return self.peak_gap

    def register(self, address, nbytes):
        if not self.refuses_to_pin:
            self.pinned_ranges[address] = nbytes
        return not self.refuses_to_pin

    def unregister(self, address):
        self._on_training_thread("unregister")
        del self.pinned_ranges[address]


def saves_apart(monkeypatch, seconds):
    monkeypatch.setattr(staging, "monotonic", itertools.count(0, seconds).__next__)


def _no_triton(words, out):
    raise ImportError("No module named 'triton'")
