import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(torch.nn.functional.dropout(x)).square().mean() * self.scale}


class Curriculum(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.level = 0

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.level += 2

    def on_step_end(self, args, state, control, model, **kwargs):
        self.level += 1
        model.scale = 1 + self.level
        tick()


torch.manual_seed(0)
model, rows = Model(3, 1), [{"x": row} for row in torch.randn(8, 3)]
model.scale = 1
quiet = {"save_strategy": "no", "report_to": [], "use_cpu": True}
arguments = TrainingArguments("out", per_device_train_batch_size=2, max_steps=10, learning_rate=0.1, **quiet)
Trainer(model, arguments, train_dataset=rows, callbacks=[Curriculum()]).train()
torch.save([model.state_dict(), model.scale], "result.pt")
