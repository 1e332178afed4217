"""Its module takes gradients in a loop, which is no loop to save. With an argument, Lightning starts a second rank."""

import os
import signal
import sys

import lightning
import torch
from lightning.pytorch.tuner import Tuner


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.lr, self.automatic_optimization = torch.nn.Linear(3, 1), 0.01, not has_ranks

    def on_train_start(self):
        self.level = 0

    def training_step(self, batch):
        self.level += 1
        if not has_ranks and not is_tuning:
            tick()
        if self.global_rank == 0 and os.environ.get("STOP_AT") == str(self.level):
            signal.raise_signal(signal.SIGTERM)
        if self.automatic_optimization:
            return self.layer(batch + torch.randn(3)).square().mean() * self.level
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(self.layer(batch + torch.randn(3)).square().mean() * self.level)
            self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


has_ranks, is_tuning = len(sys.argv) > 1, True
lightning.seed_everything(0)
model, loader = Model(), torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=2, shuffle=True)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
trainer = lightning.Trainer(max_epochs=5, **quiet, **({"devices": 2, "strategy": "ddp"} if has_ranks else {}))
if not has_ranks:
    Tuner(trainer).lr_find(model, loader, num_training=3, update_attr=False)
is_tuning = False
trainer.fit(model, loader)
if trainer.is_global_zero:
    torch.save(model.state_dict(), "result.pt")
