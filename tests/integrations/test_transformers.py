import re
import signal

import pytest
import torch
from transformers import BertConfig, BertForMaskedLM, EarlyStoppingCallback, Trainer, TrainerCallback

import savegame
from savegame.integrations.transformers import SavegameCallback
from tests.integrations import transformers_script as script
from tests.integrations.transformers_script import At, make_trainer
from tests.support import assert_same, flip_bit, run_python

pytestmark = pytest.mark.usefixtures("forked_workers")


def train(directory, callbacks=(), arguments=None, **options):
    trainer = make_trainer(directory, callbacks, **(arguments or {}))
    callback = SavegameCallback(trainer, directory / "run", **options)
    trainer.add_callback(callback)
    trainer.train()
    return trainer, callback


def without_savegame(directory, callbacks=(), **arguments):
    trainer = make_trainer(directory, callbacks, **arguments)
    trainer.train()
    return trainer


def assert_same_weights(trainer, expected):
    assert_same(trainer.model.state_dict(), expected.model.state_dict())


def fail():
    raise RuntimeError("out of memory")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return without_savegame(tmp_path_factory.mktemp("reference"))


def test_killed_and_restarted_script_ends_in_the_same_weights(tmp_path, reference):
    run_python(script.__file__, tmp_path, 8, returncode=-signal.SIGKILL)
    run_python(script.__file__, tmp_path)
    result = torch.load(tmp_path / "result.pt")
    assert result["resumed"] in (4, 6)  # the save of step 6 may have been in flight
    assert_same(result["weights"], reference.model.state_dict())


@pytest.mark.parametrize("settings", ["saved", "script"])
@pytest.mark.parametrize("finished", [False, True])
def test_an_edited_learning_rate_follows_settings(tmp_path, settings, finished):
    common = {"eval_strategy": "no", "logging_steps": 1, "warmup_steps": 1}
    if finished:
        train(tmp_path, arguments={**common, "max_steps": 2})
    else:
        with pytest.raises(RuntimeError):
            train(tmp_path, [At(3, fail)], {**common, "max_steps": 5}, every=2)
    trainer, callback = train(tmp_path, arguments={**common, "max_steps": 5, "learning_rate": 0.04}, settings=settings)
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry][2:]
    base = 0.04 if settings == "script" else 0.01
    first = 0 if finished and settings == "saved" else base * 0.75  # the old schedule had come down to nothing
    assert rates == [first, base * 0.5, base * 0.25]
    overwritten = {path for path, *_ in callback.resumed.overwritten}
    assert "optimizer.param_groups.0.initial_lr" in overwritten if settings == "saved" else not overwritten


PERSISTENT = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}


@pytest.mark.slow
def test_a_script_with_loader_workers_is_killed_twice_and_ends_in_the_same_weights(tmp_path):
    workers = {"WORKERS": "2"}
    for step in (5, 11):
        run_python(script.__file__, tmp_path, step, returncode=-signal.SIGKILL, **workers)
    run_python(script.__file__, tmp_path, **workers)
    result = torch.load(tmp_path / "result.pt")
    assert result["resumed"] in (8, 9)
    assert_same(result["weights"], without_savegame(tmp_path, dataloader_num_workers=2).model.state_dict())


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 1), (1, 2)])
@pytest.mark.slow
def test_another_number_of_workers_resumes_and_is_reported(tmp_path, before, after):
    for workers, steps, exact in ((before, 2, None), (after, 3, False), (after, 7, not after), (after, 8, True)):
        arguments = {"dataloader_num_workers": workers, "max_steps": steps, "eval_strategy": "no"}
        trainer, callback = train(tmp_path, arguments=arguments)
        assert (trainer.state.global_step, callback.resumed and callback.resumed.exact) == (steps, exact)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(script.TEXTS * 3)


class ShortStream(Stream):
    def __iter__(self):
        return iter(script.TEXTS)


class Shuffled(torch.utils.data.Dataset):
    """It augments with a generator of its own."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __len__(self):
        return len(script.TEXTS)

    def __getitem__(self, index):
        return {"input_ids": script.TEXTS[index]["input_ids"][torch.randperm(6, generator=self.generator)]}


class EndsAnEpoch(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_epoch_stop = state.global_step == 2


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda: {"data": ShortStream()}, (5, 7)),
        (lambda: {"data": Shuffled()}, (3, 5)),
        (lambda: {"callbacks": [EndsAnEpoch()]}, (2, 4)),
    ],
    ids=["further passes over a stream", "a dataset's generator", "an epoch that was ended early"],
)
def test_the_data_goes_on_where_the_step_does_not_tell(tmp_path, make, steps):
    def resume(directory, **options):
        arguments = make()
        return train(directory, arguments.pop("callbacks", ()), arguments, **options)

    expected = without_savegame(tmp_path, **make())
    resume(tmp_path, every=1, keep_last=None)
    for step in steps:
        trainer, callback = resume(tmp_path / str(step), start_from=savegame.Run(tmp_path / "run").at(step))
        assert (callback.resumed.step, callback.resumed.exact) == (step, True)
        assert_same_weights(trainer, expected)


class Wandering(Stream):
    """Each row follows from the last one, by the generator that dropout draws from."""

    def __iter__(self):
        row = script.TEXTS[0]["input_ids"]
        while True:
            row = (row + torch.randint(20, row.shape)) % 20
            yield {"input_ids": row}


def test_a_stream_that_gives_other_batches_when_it_is_read_again_is_reported(tmp_path):
    for max_steps in (5, 6):
        _, callback = train(tmp_path, arguments={"data": Wandering(), "max_steps": max_steps, "eval_strategy": "no"})
    assert ["the loader gives other batches" in gap for gap in callback.resumed.inexact] == [True]


def test_the_logged_losses_are_those_of_a_straight_run(tmp_path):
    def losses(trainer):
        return [(row["step"], row.get("loss"), row.get("train_loss")) for row in trainer.state.log_history]

    arguments = {"logging_steps": 5}
    expected = losses(without_savegame(tmp_path, **arguments))
    with pytest.raises(RuntimeError, match="out of memory"):
        train(tmp_path, [At(8, fail)], arguments, every=1)
    for _ in range(2):  # the second start finds the run finished
        assert losses(train(tmp_path, arguments=arguments)[0]) == expected


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ({}, range(1, 12)),
        ({"gradient_accumulation_steps": 1, "eval_on_start": True}, (1, 2, 5, 9, 10)),
        ({"accelerator_config": {"use_seedable_sampler": False}}, (3, 5, 9)),
        ({"data": Stream()}, (1, 7)),
        (
            {
                "lr_scheduler_type": "reduce_lr_on_plateau",
                "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
                "eval_strategy": "epoch",
                "metric_for_best_model": "loss",
            },
            (5, 7, 10),
        ),
        ({"dataloader_num_workers": 2}, (1, 4, 5, 8)),
        ({**PERSISTENT, "eval_strategy": "no"}, (2, 5, 7)),
        pytest.param(
            {"dataloader_num_workers": 1, "accelerator_config": {"use_seedable_sampler": False}},
            (5, 9),
            marks=pytest.mark.slow,
        ),
        ({"dataloader_num_workers": 2, "data": Stream()}, (7,)),
    ],
    ids=[
        *("accumulating", "single batches", "order from the global generator", "stream", "plateau"),
        *("workers", "persistent workers", "workers and the global generator", "workers on a stream"),
    ],
)
def test_resumes_exactly_from_anywhere_in_an_epoch(tmp_path, arguments, steps):
    expected = without_savegame(tmp_path, **arguments)
    saved, _ = train(tmp_path, arguments=arguments, every=1, keep_last=None)
    assert_same_weights(saved, expected)
    for step in steps:
        source = savegame.Run(tmp_path / "run").at(step)
        trainer, callback = train(tmp_path / str(step), arguments=arguments, start_from=source)
        assert (callback.resumed.step, callback.resumed.exact, trainer.state.global_step) == (step, True, 12)
        assert_same_weights(trainer, expected)


def test_an_error_releases_the_run_and_a_damaged_checkpoint_is_passed_over(tmp_path, reference, capsys):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(RuntimeError, match="out of memory"):
        train(tmp_path, [At(8, fail)], every=3, keep_best=0)
    assert signal.getsignal(signal.SIGTERM) == handler
    flip_bit(savegame.Run(tmp_path / "run").at(6).path / "model.safetensors")

    watcher = At(0, None)
    watcher.on_train_begin = lambda args, state, control, **kwargs: print("began at", state.global_step)
    trainer, callback = train(tmp_path, [watcher])
    assert (callback.resumed.step, re.findall("began at (.)", capsys.readouterr().out)) == (3, ["3"])
    assert_same_weights(trainer, reference)


def test_preemption_saves_the_step_that_was_under_way(tmp_path, reference):
    with pytest.raises(savegame.Interrupted) as stop:
        train(tmp_path, [script.send(7, signal.SIGTERM)])
    assert (stop.value.code, savegame.Run(tmp_path / "run").latest.step) == (128 + signal.SIGTERM, 7)
    assert_same_weights(train(tmp_path)[0], reference)


def test_a_finished_run_trains_no_further_until_max_steps_is_raised(tmp_path):
    constant = {"lr_scheduler_type": "constant", "eval_strategy": "no"}
    first, _ = train(tmp_path, arguments={**constant, "max_steps": 7})
    last = savegame.Run(tmp_path / "run").latest
    again, _ = train(tmp_path, [At(8, fail)], {**constant, "max_steps": 7})
    assert last.final and savegame.Run(tmp_path / "run").latest == last and again.state.global_step == 7
    assert_same_weights(again, first)
    assert_same_weights(train(tmp_path, arguments=constant)[0], without_savegame(tmp_path, **constant))


def test_early_stopping_keeps_its_count_and_its_verdict(tmp_path):
    arguments = {"eval_steps": 2, "metric_for_best_model": "loss"}
    stopper = lambda: EarlyStoppingCallback(3, early_stopping_threshold=100)  # noqa: E731
    expected = without_savegame(tmp_path, [stopper()], **arguments)
    with pytest.raises(RuntimeError, match="out of memory"):
        train(tmp_path, [stopper(), At(7, fail)], arguments, every=1)
    for _ in range(2):
        trainer, _ = train(tmp_path, [stopper()], arguments)
        assert trainer.state.global_step == expected.state.global_step == 8
        assert_same_weights(trainer, expected)


def test_the_best_checkpoint_has_the_lowest_loss_and_opens_with_from_pretrained(tmp_path):
    weights = {}
    trainer = make_trainer(tmp_path, eval_steps=2)
    for step in range(2, 13, 2):
        copy = lambda step=step: weights.update({step: {k: v.clone() for k, v in trainer.model.state_dict().items()}})  # noqa: E731
        trainer.callback_handler.callbacks.append(At(step, copy))
    trainer.add_callback(SavegameCallback(trainer, tmp_path / "run", keep_last=1))
    trainer.train()
    loss, step = min((row["eval_loss"], row["step"]) for row in trainer.state.log_history if "eval_loss" in row)
    best = savegame.Run(tmp_path / "run").best
    assert (best.score, best.step) == (loss, step)
    opened = BertForMaskedLM.from_pretrained(best.path, config=BertConfig(**script.CONFIG), local_files_only=True)
    assert_same(dict(opened.state_dict()), weights[step])


def test_works_beside_the_trainers_own_checkpoints(tmp_path, reference):
    """The final checkpoint holds the last weights, and not the best ones that the Trainer loads at the end."""
    arguments = {
        "save_strategy": "steps",
        "save_steps": 4,
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    with pytest.raises(RuntimeError, match="out of memory"):
        train(tmp_path, [At(7, fail)], arguments, every=3)
    trainer, _ = train(tmp_path, arguments=arguments)
    assert trainer.state.best_global_step < 12
    assert_same(savegame.Run(tmp_path / "run").latest.load("model"), reference.model.state_dict())


def test_takes_over_from_a_checkpoint_of_the_trainers(tmp_path):
    expected = without_savegame(tmp_path, save_strategy="steps", save_steps=5)
    for resumed in (False, True):  # then its own checkpoint is the newer
        trainer = make_trainer(tmp_path)
        callback = SavegameCallback(trainer, tmp_path / "run")
        trainer.add_callback(callback)
        trainer.train(resume_from_checkpoint=str(tmp_path / "output" / "checkpoint-5"))
        assert bool(callback.resumed) == resumed
        assert_same_weights(trainer, expected)


@pytest.mark.parametrize("arguments", [{"data": Stream(), **PERSISTENT}, {"ignore_data_skip": True}])
@pytest.mark.slow
def test_data_that_may_differ_after_a_resume_is_reported(tmp_path, arguments):
    for max_steps in (1, 2):
        _, callback = train(tmp_path, arguments={**arguments, "max_steps": max_steps, "eval_strategy": "no"})
    assert callback.resumed.inexact == ["process.batches: declared inexact"]


def test_persistent_workers_of_evaluation_are_reported(tmp_path):
    for max_steps in (4, 5):
        _, callback = train(tmp_path, arguments={**PERSISTENT, "max_steps": max_steps})
    assert callback.resumed.inexact == ["process.batches.persistent_evaluation_workers: declared inexact"]


def test_a_second_callback_replaces_the_first(tmp_path, reference):
    trainer = make_trainer(tmp_path)
    for name in ("old", "new"):
        trainer.add_callback(SavegameCallback(trainer, tmp_path / name))
    trainer.train()
    assert not (tmp_path / "old").exists() and savegame.Run(tmp_path / "new").latest.step == 12
    assert_same_weights(trainer, reference)


def test_refuses_at_start_up(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path)
    with pytest.raises(TypeError, match="needs the Trainer first"):
        SavegameCallback(tmp_path, "run")
    with pytest.raises(TypeError, match="Did you mean 'keep_last'"):
        SavegameCallback(trainer, tmp_path, keep_lats=1)
    other = make_trainer(tmp_path, [SavegameCallback(trainer, tmp_path / "run")])
    with pytest.raises(savegame.SavegameError, match="the Trainer that it was made for"):
        other.train()
    monkeypatch.setattr(other, "is_fsdp_enabled", True)
    with pytest.raises(savegame.SavegameError, match="DeepSpeed or FSDP1"):
        SavegameCallback(other, tmp_path)
    monkeypatch.delattr(Trainer, "_inner_training_loop")
    with pytest.raises(savegame.SavegameError, match=r"version of transformers .* '_inner_training_loop'"):
        SavegameCallback(make_trainer(tmp_path), tmp_path)


class Counting(torch.utils.data.Dataset):
    def __init__(self, uses_count):
        self.reads, self.uses_count = 0, uses_count

    def __len__(self):
        return len(script.TEXTS)

    def __getitem__(self, index):
        self.reads += 1
        return script.TEXTS[(index + self.reads * self.uses_count) % len(self)]


@pytest.mark.parametrize("uses_count", [False, True])
def test_a_dataset_that_counts_its_reads_is_restored_or_named(tmp_path, uses_count):
    common = {"eval_strategy": "no", "max_steps": 4}
    expected = without_savegame(tmp_path, data=Counting(uses_count), **common)
    with pytest.raises(RuntimeError):
        train(tmp_path, [At(3, fail)], {**common, "data": Counting(uses_count)}, every=2)
    trainer, callback = train(tmp_path, arguments={**common, "data": Counting(uses_count)})
    assert callback.resumed.exact != uses_count and trainer.train_dataset.reads == expected.train_dataset.reads
