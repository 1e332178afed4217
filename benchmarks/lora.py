"""What the Trainer's callback writes while LoRA trains many small tensors among the frozen ones of a Llama."""

import contextlib
import os
import statistics
import sys

import torch

import savegame
from benchmarks import common

SAVES = 5
SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12}


def _train(folder):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import peft
    import transformers

    from savegame.integrations.transformers import SavegameCallback

    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8000, **SIZES))
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(8000, (SAVES, 8))]
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder / "output", max_steps=SAVES, per_device_train_batch_size=1, use_cpu=True, **quiet
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.add_callback(SavegameCallback(trainer, folder / "run", every=1, keep_last=None))
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train()
    return trainer


def lora(folder):
    trainer = _train(folder)
    trained = [one for one in trainer.model.parameters() if one.requires_grad]
    slots = [slot for of_one in trainer.optimizer.state.values() for slot in of_one.values()]
    first, *later = savegame.Run(folder / "run").checkpoints
    earlier, written = common.sizes(first.path), []
    for checkpoint in later:
        written.append(common.bytes_written(checkpoint.path, earlier))
        earlier |= common.sizes(checkpoint.path)
    return {
        "tensors": len(trained),
        "first": common.bytes_written(first.path, {}),
        "changed": sum(one.nbytes for one in (*trained, *slots)),
        "written": max(written),
        "stall": statistics.median(checkpoint.stats["stall_seconds"] for checkpoint in later),
    }
