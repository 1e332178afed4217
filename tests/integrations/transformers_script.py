"""A masked-language-model run on the stock Trainer. As a script: DIRECTORY [STEP_TO_DIE_AT]."""

import os
import signal
import sys
from pathlib import Path

import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainerCallback, TrainingArguments, set_seed

from savegame.integrations.transformers import SavegameCallback

CONFIG = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
TEXTS = [{"input_ids": row} for row in torch.randint(1, 20, (18, 6), generator=torch.Generator().manual_seed(1))]


def mask_at_random(rows):
    labels = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": labels.masked_fill(torch.rand(labels.shape) < 0.3, 0), "labels": labels}


class At(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


def send(step, number=signal.SIGKILL):
    return At(step, lambda: os.kill(os.getpid(), number))


def make_trainer(directory, callbacks=(), data=TEXTS, **arguments):
    """An epoch is five steps, of which the last has one batch where the others have two."""
    set_seed(0)
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 12,
        "learning_rate": 1e-2,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return Trainer(
        BertForMaskedLM(BertConfig(**CONFIG)),
        TrainingArguments(str(Path(directory) / "output"), **{**settings, **arguments}),
        data_collator=mask_at_random,
        train_dataset=data,
        eval_dataset=TEXTS[:4],
        callbacks=list(callbacks),
    )


def main(directory, kill_at=0, number=signal.SIGKILL):
    trainer = make_trainer(
        directory, [send(int(kill_at), number)], dataloader_num_workers=int(os.getenv("WORKERS", "0"))
    )
    callback = SavegameCallback(trainer, Path(directory) / "run", every=3)
    trainer.add_callback(callback)
    trainer.train()
    result = {"weights": trainer.model.state_dict(), "resumed": callback.resumed and callback.resumed.step}
    torch.save(result, Path(directory) / "result.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
