"""Every call to CUDA that the backend makes. The tests put a device in its place that runs on the CPU."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from savegame.arrays.torch_devices import import_torch


class Runtime:
    def __init__(self, name: str) -> None:
        self._torch = import_torch()
        self.device = self._torch.device(name)
        self._side = self._torch.cuda.Stream(self.device)

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Triton launches on the current device, whichever the tensors are on."""
        with self._torch.cuda.device(self.device):
            yield

    def empty(self, nbytes: int) -> Any:
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device=self.device)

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
        """As far as this process may have them."""
        cuda = self._torch.cuda
        free, total = cuda.mem_get_info(self.device)
        # An older torch can be given a fraction, but cannot be asked for it.
        fraction = getattr(cuda, "get_per_process_memory_fraction", lambda device: 1.0)(self.device)
        if fraction >= 1:
            return free, total
        allowed = int(total * fraction)
        return min(free, allowed - cuda.memory_reserved(self.device)), allowed

    def below_peak(self) -> int:
        """Bytes that torch has had and given back, and may want again."""
        cuda = self._torch.cuda
        return int(cuda.max_memory_reserved(self.device) - cuda.memory_reserved(self.device))

    def register(self, address: int, nbytes: int) -> bool:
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
