"""Bare DataLoaders under `resumable` and `savegame run`, against loops without savegame."""

import json
import multiprocessing
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import savegame
from savegame.batches import following_loaders
from savegame.check.compare import between
from tests.batches import bare_loops, datasets, test_limits
from tests.batches.bare_loops import STEPS, Endless, straight
from tests.batches.loaders import as_list, make
from tests.support import run_code, run_python

pytestmark = [
    pytest.mark.usefixtures("forked_workers"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

USUAL = [
    *("drawn-shuffled-alone", "drawn-distributed-persistent", "enumerated-own_generators-workers"),
    *("enumerated-stream-persistent", "made-shuffled-persistent", "idle-shuffled-persistent", "peeked-stream-alone"),
    *("in_closure-in_place-alone", "mutated-growing-alone", "mutated-level-workers", "mutated-remembering-workers"),
]
KINDS = ("shuffled", "generator", "distributed", "in_place", "own_generators", "stream")
RARE = [
    *(f"{loop}-{kind}-{how}" for loop in ("drawn", "enumerated") for kind in KINDS for how in ("alone", "persistent")),
    *(f"{loop}-shuffled-{how}" for loop in bare_loops.LOOPS for how in ("alone", "workers")),
    *(f"mutated-{kind}-{how}" for kind in bare_loops.MUTATED for how in ("alone", "workers")),
    *("idle_after_a_peek-shuffled-persistent", "mutated-counting-persistent", "idle-accelerate-alone"),
]
GAPS = {
    "mutated-table-workers": "dataset_table_changed",
    "mutated-replay-alone": "dataset_rows_changed",
    "mutated-lines-alone": "dataset_file_changed",
    "mutated-lines-workers": "dataset_file_changed",
}


def run_to(stop, name, directory):
    steps = savegame.resumable(range(stop), directory, every=None, total=None)
    return json.loads(json.dumps(bare_loops.run(name, steps))), steps.resumed


def gaps_of(resumed):
    return [line.split()[0] for line in resumed.inexact]


def test_new_processes_go_on_with_the_batches_and_draws_of_a_straight_run(tmp_path):
    """The save finds some iterators in mid-epoch, some unstarted and some used up."""
    for stop in (6, STEPS):
        run_python(bare_loops.__file__, tmp_path, stop, *USUAL)
        for name in USUAL:
            seen, gaps = json.loads((tmp_path / f"{name}.json").read_text())
            assert not gaps, name
            assert len(seen) == stop and (stop < STEPS or seen == straight(name)), name


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(RARE) - GAPS.keys()))
def test_a_run_that_keeps_being_resumed(tmp_path, name):
    expected = straight(name)
    for stop in (1, 5, 6, 7, 8, STEPS):
        seen, resumed = run_to(stop, name, tmp_path)
        assert seen == expected[:stop]
        assert resumed is None or resumed.exact, resumed.inexact


@pytest.mark.parametrize("name", ["peeked-shuffled-persistent", "drawn-stream-alone"])
def test_a_set_up_that_is_followed_from_its_beginning(tmp_path, name):
    expected = straight(name)
    with following_loaders():
        run_to(7, name, tmp_path)
        seen, resumed = run_to(STEPS, name, tmp_path)
    assert seen == expected and resumed.exact


@pytest.mark.parametrize(
    "name", ["drawn-shuffled-workers", "peeked-stream-persistent", "enumerated-stream-alone", "mutated-endless-workers"]
)
def test_the_saved_state_is_that_of_a_run_that_never_stopped(tmp_path, name):
    """`savegame check` compares them."""
    run_to(4, name, tmp_path / "straight")
    for stop in (2, 4):
        run_to(stop, name, tmp_path / "resumed")
    assert not between(*(savegame.Run(tmp_path / one).latest for one in ("straight", "resumed")), ["resumable"])


@pytest.mark.parametrize("name", GAPS)
def test_what_cannot_be_repeated_is_a_named_gap(tmp_path, name):
    run_to(3, name, tmp_path)
    seen, resumed = run_to(6, name, tmp_path)
    assert len(seen) == 6 and {path.rpartition(".")[2] for path in gaps_of(resumed)} == {GAPS[name]}


def test_a_file_that_an_idle_loader_has_read_in_order_is_a_gap(tmp_path):
    for stop in (1, 2):
        steps = savegame.resumable(range(stop), tmp_path, total=None)
        bare_loops.idle(DataLoader(datasets.Lines(), 7), steps, [])
    assert gaps_of(steps.resumed) == ["loop.loader.dataset_file_changed"]


def draw(loader, directory, stop, change=None):
    batches, seen = None, []
    steps = savegame.resumable(range(stop), directory, every=None, total=None)
    for _ in steps:
        batches = iter(loader) if batches is None else batches
        seen.append(next(batches))
        if change:
            change(loader)
    return seen, steps.resumed


def test_it_skips_by_index_and_does_not_store_the_dataset(tmp_path):
    for stop in (40, 41):
        dataset = test_limits.Counted(tmp_path / "tally")
        dataset.tally.write_text("")
        _, resumed = draw(DataLoader(dataset, shuffle=True, collate_fn=as_list), tmp_path / "run", stop)
    assert resumed.exact and dataset.tally.read_text() == "."
    assert sum(file.stat().st_size for file in savegame.Run(tmp_path / "run").latest.path.rglob("*")) < 200_000


def test_an_edited_loader_begins_its_epoch_again(tmp_path):
    draw(DataLoader(range(20), 2, collate_fn=list), tmp_path, 2)
    seen, resumed = draw(DataLoader(range(20), 3, collate_fn=list), tmp_path, 3)
    assert seen == [[0, 1], [2, 3], [0, 1, 2]]
    assert gaps_of(resumed) == ["loop.batches.position"] and "batch_size: saved 2, live 3" in resumed.inexact[0]


def test_a_collate_function_that_is_assigned_in_mid_epoch_is_a_gap(tmp_path):
    for stop in (2, 3):
        loader = DataLoader(range(20), 2, collate_fn=list)
        _, resumed = draw(loader, tmp_path, stop, lambda loader: setattr(loader, "collate_fn", as_list))
    assert gaps_of(resumed) == ["loop.batches.collate_fn_changed"]


def test_a_queue_between_processes_is_a_gap(tmp_path):
    for stop in (2, 3):
        stream = Endless()
        stream.inbox = multiprocessing.SimpleQueue()
        _, resumed = draw(DataLoader(stream, collate_fn=list), tmp_path, stop)
    assert gaps_of(resumed) == ["loop.batches.dataset_inbox_changed", "loop.loader.dataset.inbox"]


def test_workers_that_an_unseeded_set_up_started_are_a_gap(tmp_path):
    for stop in (2, 3):
        loader, seen = make("shuffled-workers"), []
        torch.manual_seed(stop)
        steps = savegame.resumable(range(stop), tmp_path, every=None, total=None)
        bare_loops.drawn(loader, steps, seen)
    assert len(seen) == 3 and gaps_of(steps.resumed) == ["loop.batches.set_up"]


def test_a_checkpoint_with_an_iterator_can_be_loaded(tmp_path):
    draw(DataLoader(range(20), 2, collate_fn=list), tmp_path, 2)
    assert savegame.Run(tmp_path).latest.load("loop")["seen"] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("case", ["shuffled-workers", "shuffled-persistent", "stream-persistent"])
def test_workers_end_as_soon_as_the_loader_and_its_iterator_are_dropped(case):
    others = set(multiprocessing.active_children())
    with following_loaders():
        loader = make(case)
        batches = iter(loader)
        next(batches)
        workers = set(multiprocessing.active_children()) - others
        del loader, batches
        assert [worker.exitcode for worker in workers] == [0, 0]


def test_it_acts_as_torchs_iterator_does_and_is_switched_off_afterwards():
    loader = DataLoader(range(6), 2, num_workers=1, persistent_workers=True, collate_fn=list)
    with following_loaders():
        batches = iter(loader)
        assert next(batches) == [0, 1] and len(batches) == 3 and batches._num_yielded == 1
    assert iter(loader) is batches and list(batches) == [[0, 1], [2, 3], [4, 5]]
    assert type(iter(DataLoader(range(6)))).__module__.startswith("torch.")


def test_it_can_be_switched_on_before_torch_is_imported():
    code = """
        import sys
        from savegame.batches import following_loaders
        with following_loaders():
            assert "torch" not in sys.modules
            from torch.utils.data import DataLoader
            print(type(iter(DataLoader([1]))).__name__)
        print(type(iter(DataLoader([1]))).__name__)
        assert not [one for one in sys.meta_path if type(one).__module__.startswith("savegame")]
    """
    assert run_code(code).stdout.split() == ["LoaderIterator", "_SingleProcessDataLoaderIter"]


def stop_and_restart(folder, workers, name):
    script = shutil.copy(Path(__file__).with_name("episode_files.py"), folder)
    words = ["-m", "savegame", "run", "run", "--every", 16, "--", sys.executable, script, workers]
    stopped = run_python(*words, cwd=folder, STOP="20", SIGNAL=name, returncode=None)
    assert "weights" not in stopped.stdout and stopped.returncode in (128 + signal.SIGTERM, -getattr(signal, name))
    return script, run_python(*words, cwd=folder)


@pytest.mark.parametrize(
    "workers", [pytest.param(0, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.slow), 2]
)
def test_a_replay_that_only_the_loader_holds_goes_on_exactly_after_a_signal(tmp_path, workers):
    script, resumed = stop_and_restart(tmp_path, workers, "SIGTERM")
    assert resumed.stderr.splitlines()[-1].endswith("from step 21"), resumed.stderr
    (tmp_path / "straight").mkdir()
    assert resumed.stdout == run_python(script, workers, cwd=tmp_path / "straight").stdout


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_episode_files_that_came_after_the_last_save_are_a_gap(tmp_path, workers):
    _, resumed = stop_and_restart(tmp_path, workers, "SIGKILL")
    assert "weights" in resumed.stdout and "inexactly" in resumed.stderr
    assert "self._batches.dataset_folder_changed" in resumed.stderr
