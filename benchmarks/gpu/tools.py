"""Each tool behind one interface: `save` returns when training may go on, and `finish` when the files are written.

Only savegame's released names are used here, so that an earlier release can be measured by the same code.
"""

import os

import torch

import savegame
from benchmarks import common


class Tool(common.Tool):
    warm_up_saves = 1

    def finish(self):
        pass

    def close(self):
        pass


class Savegame(common.Saving, Tool):
    def __init__(self, workload, folder, **options):
        super().__init__(workload, folder)
        self.ckpt = savegame.Checkpointer(folder, workload.state, every=None, keep_last=2, **options)
        self.ckpt.resume()

    def load(self):
        self.ckpt.resume()
        return self.workload.tensors()

    def close(self):
        self.ckpt.close()


class Staged(Savegame):
    def __init__(self, workload, folder):
        super().__init__(workload, folder, device_staging_bytes="24GB")


class Direct(Savegame):
    def __init__(self, workload, folder):
        super().__init__(workload, folder, device_staging_bytes=0)


class TorchSave(Tool):
    def save(self):
        self.path.mkdir()
        torch.save(self.workload.tensors(), self.path / "state.pt")

    def load(self):
        return torch.load(self.path / "state.pt")


class Dcp(Tool):
    """With one writer that keeps its pinned memory from save to save, which is DCP's quickest way."""

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        import torch.distributed.checkpoint as dcp

        self.dcp = dcp
        self.writer = dcp.FileSystemWriter(folder, cache_staged_state_dict=workload.device.type == "cuda")

    def save(self):
        tensors = self.workload.tensors()
        self.pending = self.dcp.async_save(tensors, checkpoint_id=self.path, storage_writer=self.writer, no_dist=True)

    def finish(self):
        self.pending.result()

    def load(self):
        tensors = self.workload.tensors()
        self.dcp.load(tensors, checkpoint_id=self.path, no_dist=True)
        return tensors


class Orbax(Tool):
    """Saves JAX arrays on the same device. Making them from the tensors is not timed."""

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        platforms = "cuda,cpu" if workload.device.type == "cuda" else "cpu"
        os.environ.update(JAX_PLATFORMS=platforms, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        import jax
        import orbax.checkpoint

        self.jax, self.checkpointer = jax, orbax.checkpoint.StandardCheckpointer()

    def prepare(self):
        super().prepare()
        copies = {name: self.jax.dlpack.from_dlpack(one.clone()) for name, one in self.workload.tensors().items()}
        self.arrays = self.jax.block_until_ready(copies)

    def save(self):
        self.checkpointer.save(self.path, self.arrays)

    def finish(self):
        self.checkpointer.wait_until_finished()

    def load(self):
        arrays = self.jax.block_until_ready(self.checkpointer.restore(self.path, self.arrays))
        return {name: torch.from_dlpack(array) for name, array in arrays.items()}

    def close(self):
        self.checkpointer.close()


TOOLS = {
    "savegame": Staged,
    "savegame, default": Savegame,
    "savegame, direct": Direct,
    "baseline": Savegame,
    "torch.save": TorchSave,
    "DCP": Dcp,
    "Orbax": Orbax,
}
