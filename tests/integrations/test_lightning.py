import signal

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import savegame
from savegame.integrations.lightning import SavegameCallback
from tests.integrations.forking import KILLED, assert_same_result, server_of
from tests.integrations.lightning_scripts import build, callbacks, outcome, pl
from tests.integrations.stopping import assert_checks_as_exact, train_in_a_new_interpreter
from tests.support import assert_same, run_code

server = server_of("tests.integrations.lightning_scripts")
TERMINATED = {"by": signal.SIGTERM, "returncode": 128 + signal.SIGTERM}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what `seed_everything` leaves is undone


@pytest.mark.parametrize("setup", [pytest.param("plain", marks=pytest.mark.slow), "accumulating", "workers"])
def test_killed_three_times_it_ends_as_a_run_without_savegame(server, tmp_path, setup):
    server.run("train", tmp_path, setup, saving=False)
    server.run("train", tmp_path, setup, kill_at=3, returncode=KILLED)
    server.run("train", tmp_path, setup, kill_at=8, **TERMINATED)  # within an accumulation
    server.run("train", tmp_path, setup, kill_at=15, **TERMINATED)  # at an epoch's end
    if setup == "accumulating":
        output = train_in_a_new_interpreter("lightning_scripts", tmp_path, setup)
    else:
        output = server.run("train", tmp_path, setup)
    assert f"Resumed step {9 if setup == 'accumulating' else 15} exactly" in output, output
    assert "overwritten" not in output and "changed" not in output, output
    assert_same_result(tmp_path)
    assert savegame.Run("run").latest.final


class Crash(Exception):
    pass


def fit(setup, saving=True, crash_at=None, edits=None, ckpt_path=None, **options):
    """Saves at every safe point."""
    saver = SavegameCallback("run", **{"every": 1, **options}) if saving else None

    def act(batches):
        if batches == crash_at:
            raise Crash

    trainer, model = build(setup, saver, act, **edits or {})
    trainer.saver = saver
    if crash_at is None:
        trainer.fit(model, ckpt_path=ckpt_path)
        return trainer
    with pytest.raises(Crash):
        trainer.fit(model, ckpt_path=ckpt_path)
    assert not saver.is_open
    return trainer


# The batch in which it crashes, each time. The checkpoint is from before that batch, and an epoch has five.
CRASHES = {
    "plain": (8, 11),
    "stream": (5, 8),
    "manual": (6, 9),
    "reloading": (13, 16),
    "finetuning": (7, 13),
    "swa": (8, 18),
    "workers": (7,),
}
EVERYWHERE = [pytest.param(setup, range(2, 21), marks=pytest.mark.slow) for setup in ("accumulating", *CRASHES)]


@pytest.mark.parametrize(("setup", "crashes"), [*CRASHES.items(), *EVERYWHERE])
def test_it_resumes_at_any_batch(forked_workers, setup, crashes):
    straight = outcome(fit(setup, saving=False))
    for batch in crashes:
        fit(setup, crash_at=batch)
    resumed = fit(setup, every=None)
    assert resumed.saver.resumed.inexact == []
    assert_same(outcome(resumed), straight)


def test_two_ranks_resume_after_a_kill_and_after_a_signal_to_one(server, tmp_path):
    server.run("train", tmp_path, "ranks", saving=False)
    server.run("train", tmp_path, "ranks", kill_at=4, returncode=KILLED)
    output = server.run("train", tmp_path, "ranks", kill_at=7, by=signal.SIGTERM, whole_job=False, returncode=1)
    assert "exit code 143" in output
    output = server.run("train", tmp_path, "ranks")
    assert " exactly" in output, output
    assert_same_result(tmp_path)
    assert_same(torch.load("resumed1.pt"), torch.load("straight1.pt"))


def test_fsdp2_resumes_exactly_with_each_ranks_batch_norm(server, tmp_path):
    server.run("train_sharded", 2, tmp_path, saving=False)
    server.run("train_sharded", 2, tmp_path, kill_at=4, returncode=KILLED)
    server.run("train_sharded", 2, tmp_path, kill_at=11, returncode=KILLED)
    output = server.run("train_sharded", 2, tmp_path)
    assert "Resumed step 10 exactly" in output, output
    assert_same_result(tmp_path)
    assert_same(torch.load("resumed1.pt"), torch.load("straight1.pt"))


@pytest.mark.parametrize("ranks", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_fsdp2_goes_on_with_another_number_of_ranks(server, tmp_path, ranks):
    server.run("train_sharded", 2, tmp_path, edits={"max_epochs": 1})
    weights = torch.load("resumed.pt")[2]
    server.run("train_sharded", ranks, tmp_path, edits={"max_epochs": 1})  # which has nothing left to train
    for name in ("resumed.pt", "resumed2.pt")[:ranks]:
        assert_same(torch.load(name)[2], weights)

    server.run("train_sharded", 2, tmp_path, kill_at=8, returncode=KILLED)
    output = server.run("train_sharded", ranks, tmp_path)
    assert "Resumed step 7 inexactly" in output and f"ranks: 2 -> {ranks}" in output, output
    assert savegame.Run("run").latest.step == 20


@pytest.mark.parametrize(
    ("setup", "gap"),
    [
        ("reading_the_model", "dataset_reads_the_model"),
        ("own_batches", "batch_read_ahead"),
        ("iterator", "not_a_DataLoader"),
        ("grouped", "reduced_over_a_process_group"),
        ("by_the_clock", "validation_by_the_clock"),
    ],
)
def test_what_cannot_be_exact_is_named_and_training_goes_on(setup, gap, monkeypatch):
    monkeypatch.setattr("savegame.integrations.lightning._callback.PATIENCE_SECONDS", 0)
    fit(setup, crash_at=3)
    trainer = fit(setup, edits={"max_epochs": 2})
    assert [gap in text for text in trainer.saver.resumed.inexact] == [True]
    assert trainer.current_epoch == 2


def test_a_short_epoch_is_saved_only_at_its_end_if_its_middle_would_be_inexact(monkeypatch):
    monkeypatch.setattr("savegame.integrations.lightning._callback.PATIENCE_SECONDS", 300)
    fit("reading_the_model", crash_at=8)
    resumed = fit("reading_the_model", edits={"max_epochs": 2}).saver.resumed
    assert (resumed.step, resumed.exact) == (5, True)


def test_saving_only_between_epochs_is_exact_for_a_dataset_that_reads_the_model():
    fit("reading_the_model", crash_at=8, mid_epoch=False)
    trainer = fit("reading_the_model", mid_epoch=False)
    assert (trainer.saver.resumed.step, trainer.saver.resumed.exact) == (5, True)
    assert_same(outcome(trainer), outcome(fit("reading_the_model", saving=False)))


def test_a_finished_run_trains_no_further_unless_the_limit_grows():
    first = outcome(fit("plain", edits={"max_epochs": 2}, every=None))
    assert_same(outcome(fit("plain", edits={"max_epochs": 2})), first)
    assert len(savegame.Run("run").checkpoints) == 1
    assert_same(outcome(fit("plain", every=None)), outcome(fit("plain", saving=False)))


def test_a_run_that_stopped_early_stays_stopped_and_its_best_checkpoint_has_the_lowest_loss():
    for _ in range(2):
        stopping = callbacks.EarlyStopping("val_loss", min_delta=99, patience=2)
        trainer = fit("plain", edits={"callbacks": [stopping]}, every=None, monitor="val_loss")
        assert trainer.global_step == 15
    losses = [metrics["val_loss"] for metrics, *_ in trainer.lightning_module.history]
    assert savegame.Run("run").best.score == min(losses)
    with pytest.raises(savegame.SavegameError, match=r"'val_los' was not logged.*val_loss"):
        fit("plain", monitor="val_los", skip=["progress.trainer"])


def test_a_run_that_began_from_lightnings_own_checkpoint_resumes_from_the_newer_one():
    fit("plain", saving=False, edits={"max_epochs": 1}).save_checkpoint("own.ckpt")
    straight = outcome(fit("plain", saving=False, ckpt_path="own.ckpt"))
    for batch in (3, 6):
        fit("plain", crash_at=batch, ckpt_path="own.ckpt")
    assert_same(outcome(fit("plain", ckpt_path="own.ckpt")), straight)


def test_lightnings_own_checkpoints_and_logs_go_on():
    def edits():
        own = callbacks.ModelCheckpoint("own", monitor="val_loss", save_top_k=2)
        logging = {"logger": pl.loggers.CSVLogger("logs", version=0), "log_every_n_steps": 1}
        return {"callbacks": [own, callbacks.LearningRateMonitor()], "enable_checkpointing": True, **logging}

    fit("plain", crash_at=13, edits=edits())
    trainer = fit("plain", edits=edits())
    losses = sorted(metrics["val_loss"] for metrics, *_ in trainer.lightning_module.history)
    assert sorted(map(float, trainer.checkpoint_callback.best_k_models.values())) == losses[:2]
    assert trainer.saver.resumed.exact and trainer.validate(ckpt_path="best", verbose=False)


@pytest.mark.parametrize(("setup", "settings"), [("plain", "saved"), ("accumulating", "script")])
def test_an_edited_rate_and_length_follow_the_schedule_only_when_asked(setup, settings):
    def last_rates(trainer):
        return trainer.lightning_module.rates[-3:]

    fit(setup, crash_at=8)
    edits = {"rate": 0.02, "max_epochs": 2}
    resumed = fit(setup, edits=edits, settings=settings)
    straight = fit(setup, saving=False, edits=edits if settings == "script" else {"max_epochs": 2})
    assert last_rates(resumed) == last_rates(straight)
    assert bool(resumed.saver.resumed.overwritten) == (settings == "saved")


def test_a_run_that_stopped_early_goes_on_when_that_is_skipped():
    fit("plain", edits={"callbacks": [callbacks.EarlyStopping("val_loss", min_delta=99, patience=1)]}, every=None)
    trainer = fit("plain", edits={"callbacks": [], "max_epochs": 3}, every=None, skip=["progress.trainer"])
    assert (trainer.saver.resumed.step, trainer.global_step) == (10, 15)


def test_a_strategy_that_shards_is_refused(monkeypatch):
    trainer, model = build("plain", saver := SavegameCallback("run"))
    monkeypatch.setattr(trainer._accelerator_connector, "strategy", pl.strategies.FSDPStrategy())
    with pytest.raises(savegame.SavegameError, match="cannot save what FSDPStrategy holds"):
        saver.setup(trainer, model, "fit")


@pytest.mark.slow
def test_the_tuners_trials_are_not_saved():
    saver = SavegameCallback("run", every=1)
    trainer, model = build(
        "stream", saver, max_epochs=1, callbacks=[callbacks.LearningRateFinder(num_training_steps=12, attr_name="rate")]
    )
    trainer.fit(model)
    assert [one.step for one in savegame.Run("run").checkpoints] == [3, 4, 5]


def test_another_number_of_workers_is_refused_until_the_data_is_skipped(forked_workers):
    fit("plain", crash_at=8)
    for skip in ([], ["train_data"]):
        trainer, model = build("plain", SavegameCallback("run", skip=skip))
        model.train_dataloader = lambda stock=model.train_dataloader: torch.utils.data.DataLoader(
            stock().dataset, 2, num_workers=1
        )
        if skip:
            trainer.fit(model)
        else:
            with pytest.raises(savegame.StateMismatchError, match="num_workers: saved 0, live 1"):
                trainer.fit(model)
    assert trainer.global_step == 20


@pytest.mark.slow
def test_savegame_check_finds_it_exact(tmp_path):
    assert_checks_as_exact("lightning_scripts", tmp_path, "plain", at=8)


@pytest.mark.slow
def test_it_serves_the_package_under_its_older_name(tmp_path):
    code = """
        import pytorch_lightning as pl
        from pytorch_lightning.demos.boring_classes import BoringModel
        from savegame.integrations.lightning import SavegameCallback
        for epochs in (1, 2):
            saver = SavegameCallback("run")
            pl.Trainer(max_epochs=epochs, limit_train_batches=2, callbacks=[saver]).fit(BoringModel())
        assert saver.resumed.exact and saver.resumed.step == 2
    """
    run_code(code, cwd=tmp_path)


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.rng, self.noise, self.batches = np.random.default_rng(0), torch.Generator().manual_seed(0), 0

    def setup(self, stage):
        self.rows = torch.randn(20, 3)

    def train_dataloader(self):
        return DataLoader(self.rows[self.rng.choice(20, 10)], 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.rows[:2])

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.batches += 1
        return batch + torch.randn(batch.shape, generator=self.noise) / self.batches


class AtEpoch1(callbacks.ModelSummary):
    def __init__(self, change):
        super().__init__(0)
        self.change = change

    def on_train_epoch_start(self, trainer, _):
        if trainer.current_epoch == 1:
            self.change(trainer)


def fit_twice(saver, crash_at=None):
    def act(batches):
        if batches == crash_at:
            raise Crash

    accumulate = AtEpoch1(lambda trainer: setattr(trainer, "accumulate_grad_batches", 2))
    edits = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "callbacks": [accumulate]}
    (trainer, model), data = build("with_a_module", saver, act, **edits), Data()
    trainer.fit(model, data)
    trainer.fit_loop.max_epochs = 5
    trainer.fit(model, data)
    return outcome(trainer)


def test_a_data_modules_state_and_an_option_set_by_a_hook_come_back_in_either_of_two_fits():
    for batch in (13, 18, 23):
        with pytest.raises(Crash):
            fit_twice(SavegameCallback("run", every=1), batch)
    resumed = fit_twice(saver := SavegameCallback("run", every=1))
    assert saver.resumed.exact and saver.directory.name == "run-fit2"
    assert_same(resumed, fit_twice(None))


def test_an_optimizer_that_a_hook_replaced_is_a_gap():
    def replace(trainer):
        trainer.optimizers = [torch.optim.SGD(trainer.lightning_module.parameters(), 0.1, momentum=0.9)]

    fit("plain", crash_at=8, edits={"callbacks": [AtEpoch1(replace)]})
    trainer = fit("plain", edits={"callbacks": [AtEpoch1(replace)], "max_epochs": 2})
    assert ["optimizer_replaced" in text for text in trainer.saver.resumed.inexact] == [True]


def test_pruning_during_the_fit_is_refused_before_it_trains():
    with pytest.raises(savegame.SavegameError, match="ModelPruning"):
        fit("plain", edits={"callbacks": [callbacks.ModelPruning("l1_unstructured")]})
