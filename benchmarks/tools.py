"""Each tool behind one interface. `save` returns when training may go on, and `finish` gives the time at which the
files were durable.
"""

import shutil
import time

import numpy as np
import torch

import savegame
from benchmarks import common


def flatten(tree, prefix=""):
    """The tensors of nested dicts, by dotted path."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        elif isinstance(value, torch.Tensor | np.ndarray):
            flat[f"{prefix}{key}"] = value
    return flat


def blank(tree):
    """The same structure in new memory, for tools that only load in place."""
    if isinstance(tree, dict):
        return {key: blank(value) for key, value in tree.items()}
    return torch.empty_like(tree) if isinstance(tree, torch.Tensor) else tree


class Tool(common.Tool):
    restores_often = False  # whether its restore is timed in every round, as for those that a target names

    def finish(self):
        common.sync_tree(self.path)
        return time.perf_counter()

    def written(self):
        return sum(file.stat().st_size for file in common.files_under(self.path))

    def close(self):
        shutil.rmtree(self.folder)


class Savegame(common.Saving, Tool):
    name, ring, restores_often = "savegame", False, True

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        self.ckpt = savegame.Checkpointer(folder, workload.items(ring=self.ring), listeners=[self])
        self.ckpt.resume()
        self.seen = {}

    def prepare(self):
        super().prepare()
        self.seen = common.sizes(self.folder)

    def written(self):
        return common.bytes_written(self.folder, self.seen)

    def load(self):
        return savegame.load(self.folder)

    def close(self):
        self.ckpt.close()
        super().close()


class SavegameRing(Savegame):
    name, ring = "savegame, Ring", True


class TorchSave(Tool):
    name, restores_often = "torch.save", True

    def save(self):
        self.path.mkdir()
        torch.save(self.workload.state_dicts(), self.path / "state.pt")

    def load(self):
        return torch.load(self.path / "state.pt")


class Safetensors(Tool):
    name, restores_often = "safetensors", True

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        import safetensors.torch

        self.library = safetensors.torch

    def save(self):
        self.path.mkdir()
        self.library.save_file(flatten(self.workload.state_dicts()), self.path / "state.safetensors")

    def load(self):
        # It only maps the file. The copy is what reads it.
        return {key: mapped.clone() for key, mapped in self.library.load_file(self.path / "state.safetensors").items()}


class Dcp(Tool):
    name, stager = "torch DCP", None

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        import torch.distributed.checkpoint

        self.library = torch.distributed.checkpoint

    def save(self):
        state = self.workload.state_dicts()
        self.pending = self.library.async_save(state, checkpoint_id=self.path, async_stager=self.stager, no_dist=True)

    def finish(self):
        self.pending.result()
        return super().finish()

    def load(self):
        state = blank(flatten(self.workload.state_dicts()))
        self.library.load(state, checkpoint_id=self.path, no_dist=True)
        return state


class DcpReused(Dcp):
    name = "torch DCP, reused stager"

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        self.stager = DefaultStager(StagingOptions(False, False, False, False))

    def close(self):
        self.stager.close()
        super().close()


class Orbax(Tool):
    name = "Orbax"

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        import jax
        import orbax.checkpoint

        jax.config.update("jax_platforms", "cpu")
        self.checkpointer = orbax.checkpoint.StandardCheckpointer()

    def arrays(self):
        return {key: tensor.numpy() for key, tensor in flatten(self.workload.state_dicts()).items()}

    def save(self):
        self.checkpointer.save(self.path, self.arrays())

    def finish(self):
        self.checkpointer.wait_until_finished()
        return super().finish()

    def load(self):
        return self.checkpointer.restore(self.path, self.arrays())

    def close(self):
        self.checkpointer.close()
        super().close()


class Torchsnapshot(Tool):
    name = "torchsnapshot"

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        import torchsnapshot

        self.library = torchsnapshot

    def save(self):
        self.pending = self.library.Snapshot.async_take(str(self.path), self.workload.state)

    def finish(self):
        self.pending.wait()
        return super().finish()

    def load(self):
        state = {name: self.library.StateDict(blank(one)) for name, one in self.workload.state_dicts().items()}
        self.library.Snapshot(str(self.path)).restore(state)
        return {name: one.data for name, one in state.items()}


class TorchRL(Tool):
    name = "torchrl.checkpoint"

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        from torchrl.checkpoint import Checkpoint

        self.checkpoint = Checkpoint(**workload.state)

    def save(self):
        self.checkpoint.save(self.path)

    def load(self):
        # Like safetensors it may only map the files.
        state = {name: self.checkpoint.read_component(self.path, name) for name in self.workload.state}
        return {key: tensor.clone() for key, tensor in flatten(state).items()}


class Sb3Pickle(TorchSave):
    """What `save_replay_buffer` does with the buffer, and `torch.save` for the model."""

    name, restores_often = "SB3 buffer pickle", False

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        from stable_baselines3.common import buffers, save_util

        self.library, self.buffer = save_util, object.__new__(buffers.ReplayBuffer)
        vars(self.buffer).update(workload.arrays)

    def save(self):
        self.path.mkdir()
        torch.save({**self.workload.state_dicts(), "replay": None}, self.path / "state.pt")
        self.library.save_to_pkl(self.path / "buffer.pkl", self.buffer)

    def load(self):
        return {**super().load(), "replay": vars(self.library.load_from_pkl(self.path / "buffer.pkl"))}


PEERS = [TorchSave, Safetensors, Dcp, DcpReused, Orbax, Torchsnapshot, TorchRL]
TOOLS = {
    "small": [Savegame, *PEERS],
    "large": [Savegame, *PEERS],
    "frozen": [Savegame, TorchSave],
    "atari": [Savegame, SavegameRing, *PEERS, Sb3Pickle],
    "floats": [Savegame, SavegameRing, *PEERS, Sb3Pickle],
    "tensors": [Savegame, TorchSave, Safetensors],
}
