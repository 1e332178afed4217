"""TRL's trainers and the stock one, on a tiny random Llama. Every run crosses the end of an epoch."""

import collections
import os
import random
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")

import datasets
import peft
import pyarrow
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.distributed import DistributedConfig
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from savegame.integrations.transformers import SavegameCallback
from savegame.snapshot.staging import Staging
from savegame.store import fs
from tests.integrations import sharded
from tests.integrations.forking import kill_self
from tests.integrations.stopping import stop

SETTINGS = {
    **{"max_steps": 9, "learning_rate": 0.01, "per_device_train_batch_size": 2, "use_cpu": True, "bf16": False},
    **{"save_strategy": "no", "logging_steps": 4, "report_to": [], "disable_tqdm": True},
}
PROMPTS = [f"{first} {second}" for first in "abc" for second in "ef"]
GENERATING = {"num_generations": 2, "max_completion_length": 4}
METHODS = {
    "grpo": (GRPOTrainer, GRPOConfig, GENERATING),
    "rloo": (RLOOTrainer, RLOOConfig, GENERATING),
    "dpo": (DPOTrainer, DPOConfig, {}),
}

datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()


def make_tokenizer():
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", *"abcdefghij"])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def save_base_model(folder, **sizes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, **sizes}
    config = LlamaConfig(vocab_size=12, pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes)
    LlamaForCausalLM(config).save_pretrained(Path(folder) / "base")


def reward(completions, **_):
    return [text.count("a") + random.random() for text in completions]


def make_data(method):
    columns = {"prompt": PROMPTS * (2 if method == "dpo" else 1)}
    if method == "dpo":
        columns |= {"chosen": [f" a {word}" for word in "abcdefghijab"], "rejected": [" j i", " h"] * 6}
    return datasets.Dataset(pyarrow.table(columns), fingerprint="prompts")


class Centred(LlamaForCausalLM):
    """It has an attribute that training changes, and a buffer that differs between ranks."""

    def __init__(self, config):
        super().__init__(config)
        self.passes = 0
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, input_ids, labels):
        output = super().forward(input_ids, labels=labels)
        self.passes += 1
        self.centre.lerp_(output.loss.detach(), 1 / self.passes)
        return {"loss": (output.loss - 0.5 * self.centre).square()}


def make_stock_trainer(loads_shards=False, **arguments):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(2, 12, (16, 5))]
    settings = transformers.TrainingArguments("output", **{**SETTINGS, **arguments})
    if loads_shards:
        model = LlamaForCausalLM.from_pretrained("base", distributed_config=DistributedConfig(fsdp_size=2))
    else:
        model = Centred(LlamaConfig.from_pretrained("base", attention_dropout=0.1))
    return transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:4])


def make_trainer(method, lora=None, stream=False, **arguments):
    transformers.set_seed(0)
    if method == "stock":
        return make_stock_trainer(**arguments)
    trainer_class, config_class, own = METHODS[method]
    data = make_data(method)
    return trainer_class(
        "base",
        args=config_class("output", **{**SETTINGS, "beta": 0.1, **own, **arguments}),
        train_dataset=data.to_iterable_dataset() if stream else data,
        eval_dataset=data.select(range(2)),
        processing_class=make_tokenizer(),
        peft_config=lora and peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **lora),
        **({} if method == "dpo" else {"reward_funcs": reward}),
    )


class Killer(transformers.TrainerCallback):
    """Kills the job in the step that follows `step`."""

    def __init__(self, saver, step):
        self.saver, self.step = saver, step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step and state.is_world_process_zero:
            stop(self.saver)


class Reporter(transformers.TrainerCallback):
    """Prints the resume report. With `keeps_start`, it writes what was restored to a file."""

    def __init__(self, trainer, saver, keeps_start):
        self.trainer, self.saver, self.keeps_start = trainer, saver, keeps_start

    def on_train_begin(self, args, state, control, optimizer, **_):
        print(self.saver.resumed)
        if self.keeps_start:
            start = {**weights_of(self.trainer), "moments": sharded.whole_moments(optimizer)}
            if state.is_world_process_zero:
                torch.save(start, "start.pt")


class Resharder(transformers.TrainerCallback):
    """TRL cannot move a reference model whose last layers FSDP2 has left whole after a forward pass."""

    def __init__(self, reference):
        self.reference = reference

    def on_optimizer_step(self, *_, **__):
        for module in self.reference.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def weights_of(trainer):
    parts = {"model": trainer.model, "reference": getattr(trainer, "ref_model", None)}
    return {name: sharded.whole_weights(part) for name, part in parts.items() if part is not None}


def without_times(entry):
    return {name: value for name, value in entry.items() if "time" not in name and "per_second" not in name}


def train(folder, setup, saving=True, kill_at=None, keeps_start=False, **options):
    """Print what was resumed, and write the weights and the log to a file."""
    os.chdir(folder)
    trainer = make_trainer(**setup)
    if trainer.is_fsdp_enabled and getattr(trainer.args, "sync_ref_model", False):
        trainer.add_callback(Resharder(trainer.ref_model))
    if saving:
        saver = SavegameCallback(trainer, "run", every=1, keep_last=2, **options)
        trainer.add_callback(saver)
        trainer.add_callback(Killer(saver, kill_at))
        trainer.add_callback(Reporter(trainer, saver, keeps_start))
    loss = trainer.train().training_loss
    result = {**weights_of(trainer), "loss": loss, "log": list(map(without_times, trainer.state.log_history))}
    if trainer.is_world_process_zero():
        torch.save(result, "resumed.pt" if saving else "straight.pt")


def die_saving(step):
    """Kill this process once it has written a file of the checkpoint at `step`."""
    save, sync = SavegameCallback.step, fs.fsync

    def arm(saver, now, **options):
        if now == step:
            saver.checkpointer.wait()
            fs.fsync = lambda descriptor: (sync(descriptor), kill_self())
        return save(saver, now, **options)

    SavegameCallback.step = arm


def train_on_ranks(ranks, folder, setup, kill_saving=None, **options):
    """With "fsdp" in `setup`, accelerate shards the models. The last rank is killed as it saves `kill_saving`."""

    def one_rank():
        if setup.get("fsdp"):
            sharded.let_accelerate_shard_on_the_cpu()
        if kill_saving and torch.distributed.get_rank() == ranks - 1:
            die_saving(kill_saving)
        train(folder, {**setup, "ddp_backend": "gloo"}, **options)

    sharded.run_ranks(ranks, folder, one_rank)


def train_and_note_copies(folder, setup):
    """Write how many bytes were copied to staging memory for each save."""
    os.chdir(folder)
    trainer, copied, on_host = make_trainer(**setup), collections.Counter(), Staging.on_host

    def noting(staging, nbytes, *rest):
        copied[trainer.state.global_step] += nbytes
        return on_host(staging, nbytes, *rest)

    Staging.on_host = noting
    trainer.add_callback(SavegameCallback(trainer, "run", every=1, keep_last=None))
    trainer.train()
    torch.save(dict(copied), "copied.pt")
