"""Lightning's stock Trainer on a tiny module, in which each random number and logged value reaches the result."""

import collections
import os
import random
import signal

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import CombinedLoader
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

from savegame.integrations.lightning import SavegameCallback
from tests.integrations import sharded
from tests.integrations.stopping import stop


class Noisy(Dataset):
    def __init__(self, size, shift=0.0):
        self.rows, self.shift = torch.linspace(-1, 1, size * 3).reshape(size, 3), shift

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.shift + 0.1 * (torch.randn(3) + random.random() + np.random.random())


class Stream(IterableDataset):
    def __init__(self, size, source=None):
        self.rows, self.source = Noisy(size), source

    def __iter__(self):
        return (self.rows[index] for index in torch.randperm(len(self.rows)))


class Net(pl.LightningModule):
    """An epoch has five batches."""

    def __init__(self, setup, rate):
        super().__init__()
        self.save_hyperparameters()
        self.kind, self.rate, self.automatic_optimization = setup, rate, setup != "manual"
        self.backbone = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.2))
        self.head, self.mean = torch.nn.Linear(4, 1), torchmetrics.MeanMetric()
        self.sign, self.seen, self.losses, self.history, self.rates = 1, 0, [], [], []

    def configure_model(self):
        if self.kind == "sharded":
            for part in (self.backbone, self.head):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        rows = sum(batch.values()) if isinstance(batch, collections.abc.Mapping) else batch
        return (self.head(self.backbone(rows)) - self.sign * rows.sum(1, keepdim=True)).square().mean()

    def on_train_epoch_start(self):
        self.sign, self.seen = -self.sign, 0
        if self.kind == "plain":
            self.trainer.train_dataloader.dataset.shift = self.current_epoch + random.random()

    def training_step(self, batch, batch_idx):
        loss, self.seen = self.loss(batch), self.seen + 1
        self.losses.append(loss.detach())
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        self.mean(loss)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=2, sync_dist=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True, batch_size=2)
        if self.kind == "grouped":
            self.log("some", loss, on_epoch=True, batch_size=2, sync_dist_group="some ranks")
        if batch_idx == 0:
            self.log("first", loss, on_step=False, on_epoch=True, reduce_fx="max", batch_size=2)
        if self.kind == "manual":
            self.manual_backward(loss)
            optimizer = self.optimizers()[batch_idx % 2]
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=2, sync_dist=True)

    def on_train_epoch_end(self):
        metrics = {name: float(value) for name, value in sorted(self.trainer.callback_metrics.items())}
        self.history.append([metrics, float(sum(self.losses)), self.seen, self.global_step, self.current_epoch])
        self.losses.clear()

    def configure_optimizers(self):
        if self.kind == "manual":
            return [torch.optim.Adam(part.parameters(), self.rate) for part in (self.backbone, self.head)]
        optimizer = torch.optim.Adam([one for one in self.parameters() if one.requires_grad], self.rate)
        if self.kind == "accumulating":
            steps = self.trainer.estimated_stepping_batches
            schedule = {"scheduler": lr_scheduler.OneCycleLR(optimizer, self.rate, steps), "interval": "step"}
        elif self.kind == "workers":
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            schedule = {"scheduler": plateau, "monitor": "loss_epoch"}
        else:
            schedule = {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.5)}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def train_dataloader(self):
        if self.kind == "workers":
            return DataLoader(Noisy(12), 2, shuffle=True, num_workers=2, persistent_workers=True)
        if self.kind in ("stream", "reading_the_model"):
            return DataLoader(Stream(10, self.loss if self.kind != "stream" else None), 2)
        if self.kind == "own_batches":
            return DataLoader(Stream(10), 2, collate_fn=lambda rows: collections.UserDict(rows=torch.stack(rows)))
        if self.kind == "iterator":
            return (Noisy(2)[:] for _ in range(99))
        if self.kind == "manual":
            cycled = DataLoader(Noisy(4), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
            return CombinedLoader({"rows": range(5), "cycled": cycled}, "max_size_cycle")
        if self.kind == "reloading":
            return DataLoader(Noisy(10, self.current_epoch + random.random()), 2, shuffle=True)
        return DataLoader(Noisy(10 * self.trainer.world_size), 2, shuffle=True)

    def val_dataloader(self):
        if self.kind == "workers":
            return DataLoader(Noisy(6), 2, num_workers=1, persistent_workers=True)
        return DataLoader(Noisy(6, random.random()), 2)


class Counter(pl.Callback):
    """It has state, and no `state_dict`."""

    def __init__(self, act):
        self.act, self.batches = act, 0

    def on_train_batch_end(self, trainer, *_):
        self.trainer, self.batches = trainer, self.batches + 1
        self.act(self.batches)


def options_of(setup):
    """For the Trainer, with its further callbacks."""
    ranks = pl.strategies.DDPStrategy(start_method="fork", process_group_backend="gloo")
    if setup == "sharded":
        count = torch.distributed.get_world_size()
        return {"strategy": pl.strategies.ModelParallelStrategy(count, 1), "devices": count}
    return {
        "plain": {"callbacks": [callbacks.EarlyStopping("val_loss", patience=9)], "enable_progress_bar": True},
        "accumulating": {"accumulate_grad_batches": 2, "val_check_interval": 3, "check_val_every_n_epoch": None},
        "workers": {"limit_train_batches": 5, "num_sanity_val_steps": 0},
        "reloading": {"reload_dataloaders_every_n_epochs": 2, "check_val_every_n_epoch": 2},
        "finetuning": {"callbacks": [callbacks.BackboneFinetuning(1), callbacks.EMAWeightAveraging(decay=0.5)]},
        "swa": {"callbacks": [callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=2)]},
        "iterator": {"limit_train_batches": 5},
        "by_the_clock": {"val_check_interval": {"hours": 1}},
        "ranks": {"strategy": ranks, "devices": 2},
    }.get(setup, {})


def build(setup, saver=None, act=lambda batches: None, rate=0.05, **edits):
    pl.seed_everything(0, verbose=False)
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    options = {"accelerator": "cpu", "max_epochs": 4, "callbacks": [], **quiet, **options_of(setup), **edits}
    options["callbacks"] = [*([saver] if saver else []), Counter(act), *options["callbacks"]]
    return pl.Trainer(**options), Net(setup, rate)


def outcome(trainer):
    model = trainer.lightning_module
    rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
    counted = next(one.batches for one in trainer.callbacks if isinstance(one, Counter))
    drawn = [random.random(), np.random.random(), torch.rand(1)]
    return [model.history, model.rates, sharded.whole_weights(model), rates, counted, trainer.global_step, drawn]


class Keeper(pl.Callback):
    """Ranks are processes of their own, so each writes its result itself."""

    def on_fit_end(self, trainer, _):
        saver = next((one for one in trainer.callbacks if isinstance(one, SavegameCallback)), None)
        print(saver and saver.resumed)
        torch.save(outcome(trainer), f"{'resumed' if saver else 'straight'}{trainer.global_rank or ''}.pt")


def train(folder, setup, saving=True, kill_at=None, by=signal.SIGKILL, whole_job=True, edits=None, **options):
    """`kill_at` counts batches."""
    os.chdir(folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    saver = SavegameCallback("run", **{"every": 1, **options}) if saving else None

    def act(batches):
        if batches == kill_at and trainer.is_global_zero:
            stop(saver, by) if whole_job else signal.raise_signal(by)

    trainer, model = build(setup, saver, act, **edits or {})
    trainer.callbacks.append(Keeper())
    trainer.fit(model)


def train_sharded(ranks, folder, **options):
    sharded.run_ranks(ranks, folder, lambda: train(folder, "sharded", **options))
