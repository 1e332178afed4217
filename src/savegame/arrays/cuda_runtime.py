"""Every call to CUDA that the backend makes. The tests put a device in its place that runs on the CPU."""

from __future__ import annotations

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from savegame.arrays import cuda_driver
from savegame.arrays.torch_devices import import_torch


class Runtime:
    """The calls to CUDA for one device."""

    def __init__(self, name: str) -> None:
        self._torch = import_torch()
        self.device = self._torch.device(name)
        self._apart = self._torch.cuda.Stream(self.device)  # runs nothing: torch caches memory for each stream
        self._side: Any = None

    def open_side_stream(self) -> None:
        """Make the stream for `copy_aside`, through the driver.

        torch deals out its streams in rotation, so a script might capture a graph on any of those.
        """
        if platform.system() == "Windows" or "microsoft" in platform.release().lower():
            raise RuntimeError("the driver of Windows may hold a copy back until something waits for it")
        with self.selected():
            self.synchronize()  # which gives this thread the device's context
            self._side = self._torch.cuda.ExternalStream(cuda_driver.new_stream(), self.device)

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Make this the current device for the block. Triton launches on that one, whichever the tensors are on."""
        with self._torch.cuda.device(self.device):
            yield

    def empty(self, nbytes: int) -> Any:
        """Return uninitialised bytes on the device.

        They never lie in a block that training has had, where they would keep the rest from being used whole.
        """
        with self._torch.cuda.stream(self._apart):
            return self._torch.empty(nbytes, dtype=self._torch.uint8, device=self.device)

    def slab(self, nbytes: int) -> Any:
        """Return memory that `free` gives back to the driver, and so to simulators too. Raises MemoryError."""
        with self.selected():
            return self._torch.as_tensor(cuda_driver.DriverMemory(nbytes), device=self.device)

    def free(self, slab: Any) -> None:
        with self.selected():
            cuda_driver.free(slab.data_ptr())

    def pinned(self, nbytes: int) -> Any:
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device="cpu", pin_memory=True)

    def copy_all(self, targets: list[Any], sources: list[Any]) -> None:
        self._torch._foreach_copy_(targets, sources)

    def copy_aside(self, *pairs: tuple[Any, Any]) -> None:
        """Queue copies, in order, on a stream that training does not use."""
        with self.selected(), self._torch.cuda.stream(self._side):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def synchronize(self) -> None:
        self._torch.cuda.synchronize(self.device)

    def free_and_total(self) -> tuple[int, int]:
        """Return the device's free and total bytes, as far as this process may have them."""
        cuda = self._torch.cuda
        free, total = cuda.mem_get_info(self.device)
        # An older torch can be given a fraction, but cannot be asked for it.
        fraction = getattr(cuda, "get_per_process_memory_fraction", lambda device: 1.0)(self.device)
        if fraction >= 1:
            return free, total
        allowed = int(total * fraction)
        return min(free, allowed - cuda.memory_reserved(self.device)), allowed

    def below_peak(self) -> int:
        """Return the bytes that torch has had and given back, and may want again."""
        cuda = self._torch.cuda
        return int(cuda.max_memory_reserved(self.device) - cuda.memory_reserved(self.device))

    def register(self, address: int, nbytes: int) -> bool:
        """Page-lock host memory. Return False if CUDA refuses."""
        with self.selected():
            if int(self._torch.cuda.cudart().cudaHostRegister(address, nbytes, 0)) == 0:
                return True
            # The error stays with this thread until a launch checks for one. That must not be the user's.
            with suppress(RuntimeError):
                self._torch.ones(1, device=self.device)
        return False

    def unregister(self, address: int) -> None:
        with self.selected():
            self._torch.cuda.cudart().cudaHostUnregister(address)
