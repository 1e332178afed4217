"""Checkpoints that are malformed on purpose, and names that would make bad paths."""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import savegame
from savegame.cli import main
from savegame.format import limits, names, trees
from tests.durability.forgery import forge, manifest_of, replace
from tests.durability.graphs import named_entries
from tests.durability.malformed import BOMBS, GRAPHS, mapped, places_for
from tests.durability.workload import PART_BYTES, noise, resumed
from tests.support import ROOT, assert_same, run_code


@pytest.fixture
def model(seam, tmp_path):
    return savegame.save(tmp_path / "model", {"a": np.arange(4), "b": np.ones(2 * PART_BYTES, np.uint8)}).path


UNDER_A_CAP = """
import faulthandler, json, resource, sys
import numpy as np
from click.testing import CliRunner
import savegame
from savegame.cli import main
from savegame.format import limits

def resume(path):
    with savegame.Checkpointer(path, {"a": [np.arange(4)], "b": np.zeros(8, np.uint8)}) as ckpt:
        ckpt.resume()

def show(path):
    error = CliRunner().invoke(main, ["show", path]).exception
    return None if error is None or type(error) is SystemExit else f"`savegame show` raised {error!r}"

limits.memory_bytes = lambda: 16 << 30  # so that the reasons are the same on every machine
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
read = {"load": savegame.load, "resume": resume}[sys.argv[1]]
for path in sys.argv[2:]:
    print(path, file=sys.stderr)
    faulthandler.dump_traceback_later(30, exit=True)
    try:
        read(path)
        message = None
    except savegame.SavegameError as error:
        message = str(error)
    print(json.dumps([message, show(path) if read is savegame.load else None]))
"""


def spoil(folder, change):
    raw = manifest_of(folder)
    if (text := change(folder, raw)) is not False:
        forge(folder, text or raw)


def wrongly_refused(cases, paths, how):
    """Read each in a process that has little memory and time, and return the errors that are not as expected."""
    lines = run_code(UNDER_A_CAP, how, *paths, MALLOC_ARENA_MAX="1").stdout.splitlines()
    return [
        f"{name}: {escaped or message}"
        for (name, (_, reason)), (message, escaped) in zip(cases.items(), map(json.loads, lines), strict=True)
        if escaped or not re.search(reason, message or "")
    ]


def test_bombs_are_refused_for_the_right_reason_within_256_mib(model, tmp_path):
    folders = [shutil.copytree(model, tmp_path / str(number)) for number in range(len(BOMBS))]
    for folder, (change, _) in zip(folders, BOMBS.values(), strict=True):
        spoil(folder, change)
    wrong = wrongly_refused(BOMBS, folders, "load")
    for folder in folders:
        shutil.rmtree(folder)
    assert not wrong, "\n".join(wrong)


def saved_run(directory, state):
    """Returns the folder of its one checkpoint."""
    with savegame.Checkpointer(directory, state) as ckpt:
        ckpt.save(1)
    return savegame.Run(directory).latest.path


def resume(directory, state, **options):
    with savegame.Checkpointer(directory, state) as ckpt:
        ckpt.resume(**options)
        return ckpt.resumed


@pytest.mark.parametrize("how", ["load", "resume"])
def test_malformed_graphs_are_refused_for_the_right_reason_within_256_mib(seam, tmp_path, how):
    folder = saved_run(tmp_path / "run", {"a": [np.arange(4)], "b": np.ones(8, np.uint8)})
    runs = [shutil.copytree(folder.parent, tmp_path / str(number)) for number in range(len(GRAPHS))]
    for run, (change, _) in zip(runs, GRAPHS.values(), strict=True):
        spoil(run / folder.name, change)
    wrong = wrongly_refused(GRAPHS, runs, how)
    assert not wrong, "\n".join(wrong)


def test_what_passes_a_limit_is_not_written_either(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "JSON_TOKENS", 500)
    with pytest.raises(savegame.UnsupportedValueError, match="words: too many separate values"):
        savegame.save(tmp_path / "model", {"a": 1, "words": ["word"] * 600})
    assert not os.listdir(tmp_path)
    with pytest.raises(savegame.SaveFailedError, match="step or commit number must be at most"):
        with savegame.Checkpointer(tmp_path, {"a": {}}) as ckpt:
            ckpt.save(1 << 63)


def test_the_deepest_tree_that_is_written_is_also_read(tmp_path):
    deep = 1
    for level in range(limits.DEPTH):
        deep = {"k": deep} if level % 2 else (deep,)
    assert savegame.save(tmp_path / "model", {"deep": deep}).load("deep") == deep


def test_a_run_with_a_newer_checkpoint_is_refused_and_not_resumed_from_an_older_one(seam, tmp_path):
    work, ckpt = resumed(tmp_path)
    with ckpt:
        work.save_next(ckpt)
        work.save_next(ckpt)
    newest = savegame.Run(tmp_path).latest.path
    forge(newest, {**manifest_of(newest), "version": 99})
    for attempt in (resumed, savegame.load):
        with pytest.raises(savegame.FormatVersionError, match="Upgrade savegame"):
            attempt(tmp_path)


@pytest.mark.parametrize(
    "path",
    ["../secret", "b/../../secret", "{secret}", "..\\secret", "C:secret", "b//x", "", ".", "a\0", "a\n", "NUL", "a."],
)
def test_a_path_that_could_leave_the_folder(model, path):
    secret = shutil.copy(model / "a.safetensors", model.parent / "secret")
    raw = manifest_of(model)
    raw["items"]["a"]["files"][0]["path"] = path.format(secret=secret)
    forge(model, raw)
    with pytest.raises(savegame.CorruptCheckpointError, match="could leave the checkpoint's folder"):
        savegame.load(model)


@pytest.mark.parametrize("name", ["manifest.json", "a.safetensors", "b"])
def test_a_link_that_leaves_the_folder(model, name):
    (model / name).symlink_to((model / name).rename(model.parent / "outside"))
    for attempt in (savegame.load, lambda path: savegame.Checkpoint(path).verify()):
        with pytest.raises(savegame.CorruptCheckpointError, match="symbolic link"):
            attempt(model)


@pytest.mark.parametrize("name", [".writer.lock", ".run-id", "marks", "marks/.lock", "marks/.changes", "extras"])
@pytest.mark.parametrize("target", ["outside", "outside/file"])
def test_links_in_a_run_lead_no_write_out_of_it(seam, tmp_path, name, target):
    run, outside = tmp_path / "run", tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("precious")
    work, ckpt = resumed(run)
    with ckpt:
        work.save_next(ckpt)
        savegame.Run(run).latest.set_score(1)
    (savegame.Run(run).latest.path / "file").write_text("planted")
    shutil.rmtree(run / name) if (run / name).is_dir() else (run / name).unlink(missing_ok=True)
    (run / name).symlink_to(tmp_path / target)
    try:
        work, ckpt = resumed(run, keep_last=1)
        with ckpt:
            work.save_next(ckpt, score=2)
        savegame.Run(run).latest.pin()
    except savegame.SavegameError as error:
        assert name in str(error)
    assert os.listdir(outside) == ["file"] and (outside / "file").read_text() == "precious"


def test_a_run_whose_checkpoint_is_a_link_does_not_start_afresh(seam, tmp_path):
    work, ckpt = resumed(tmp_path / "run")
    with ckpt:
        work.save_next(ckpt)
    path = savegame.Run(tmp_path / "run").latest.path
    path.symlink_to(path.rename(tmp_path / "elsewhere"))
    with pytest.raises(savegame.CorruptCheckpointError, match="is a symbolic link"):
        resumed(tmp_path / "run")


@pytest.mark.parametrize("item", ["savegame.random", "legacy", "twister", "philox"])
def test_a_generator_position_out_of_range(tmp_path, item):
    """NumPy would take it, and read memory there at the next draw."""
    state = {"legacy": np.random.RandomState(0), "twister": np.random.MT19937(0), "philox": np.random.Philox(0)}
    folder = saved_run(tmp_path, state)
    raw = manifest_of(folder)
    for name, table, row in named_entries(raw["items"][item]["graph"]):
        if name in ("pos", "buffer_pos"):
            table["v"][row] = 700
    forge(folder, raw)
    with pytest.raises(savegame.SavegameError, match="out of range"):
        resume(tmp_path, state)


def test_a_generator_position_out_of_range_in_format_2(tmp_path):
    run = shutil.copytree(ROOT / "tests/golden/v2/graph", tmp_path / "run")
    folder = savegame.Run(run).latest.path
    raw = manifest_of(folder)
    raw["items"] = {"savegame.random": raw["items"]["savegame.random"]}
    for node in trees.walk(raw["items"]["savegame.random"]["tree"]):
        if "pos" in node.get("k", ()):
            node["v"][node["k"].index("pos")] = 700
    forge(folder, raw)
    with pytest.raises(savegame.SavegameError, match="out of range"):
        resume(run, {})


@pytest.fixture
def precious(tmp_path):
    """A file outside the run, as large as the saved array. It must stay as it is."""
    file = tmp_path / "precious"
    file.write_bytes(b"precious" * 4)
    yield file
    assert file.read_bytes() == b"precious" * 4


def run_with_a_map(directory, file):
    """Training maps the file, so a restart has no live array to restore into."""
    state = {"a": []}
    with savegame.Checkpointer(directory, state) as ckpt:
        ckpt.resume()
        state["a"].append(np.memmap(file, np.int64, "w+", shape=4))
        state["a"][0][:] = range(4)
        ckpt.save(1)
    return savegame.Run(directory).latest.path


def test_the_file_that_a_run_mapped_is_written_again(tmp_path):
    run_with_a_map(tmp_path / "run", tmp_path / "rows")
    if not hasattr(os, "listxattr") or not os.listxattr(tmp_path / "rows"):
        pytest.skip("this filesystem keeps no extended attributes")
    np.memmap(tmp_path / "rows", np.int64, "r+")[:] = 9
    assert resume(tmp_path / "run", {"a": []}).exact
    assert np.fromfile(tmp_path / "rows", np.int64).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("how", ["named", "named without a mark", "linked", "mapped by another run"])
def test_a_writable_map_leads_no_write_to_another_file(tmp_path, precious, how):
    folder = run_with_a_map(tmp_path / "run", tmp_path / "rows")
    if how == "mapped by another run":
        saved_run(tmp_path / "other", {"a": [np.memmap(precious, np.int64, "r+")]})
    raw = manifest_of(folder)
    note = raw["items"]["a"]["arrays"][0]["mapped"]
    note.update(inode=precious.stat().st_ino, size=precious.stat().st_size)  # whoever can list a file knows these
    if how == "linked":
        (tmp_path / "rows").unlink()
        (tmp_path / "rows").symlink_to(precious)
    else:
        note.update(file=str(precious), mark=None if how == "named without a mark" else note["mark"])
    forge(folder, raw)
    state = {"a": []}
    assert "maps a temporary file now" in str(resume(tmp_path / "run", state).gaps[0])
    for (found,) in (state["a"], savegame.load(folder)["a"]):
        assert found.tolist() == [0, 1, 2, 3]
        found[:] = 9


def test_a_run_that_starts_from_another_does_not_write_to_its_file(tmp_path):
    run_with_a_map(tmp_path / "theirs", tmp_path / "rows")
    np.memmap(tmp_path / "rows", np.int64, "r+")[:] = 9
    assert not resume(tmp_path / "ours", {"a": []}, start_from=tmp_path / "theirs").exact
    assert np.fromfile(tmp_path / "rows", np.int64).tolist() == [9] * 4


def test_a_read_only_map_cannot_be_written_through(tmp_path, precious):
    folder, state = saved_run(tmp_path / "run", {"a": [np.arange(4)]}), {"a": [np.arange(4)]}
    spoil(folder, mapped(file=str(precious), size=32, dtype="int64", shape=[4], strides=[8], mode="r+"))
    assert "contents have changed" in str(resume(tmp_path / "run", state).gaps[0])
    with pytest.raises(ValueError, match="WRITEABLE"):
        state["a"][0].flags.writeable = True


def test_a_map_of_terabytes_does_not_fill_the_disk(tmp_path, monkeypatch):
    folder = run_with_a_map(tmp_path / "run", tmp_path / "rows")
    raw = manifest_of(folder)
    spec = raw["items"]["a"]["arrays"][0]
    del spec["file"], spec["key"]
    spec.update(shape=[1 << 38], part_bytes=limits.PART_BYTES, parts=[None] * (1 << 18))
    spec["mapped"]["size"] = 1 << 41
    forge(folder, raw)
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: pytest.fail("it made the file"))
    with pytest.raises(savegame.SavegameError, match="no room for it"):
        resume(tmp_path / "run", {"a": []})


CALLED = []


def trap(*arguments, **options):
    CALLED.append(arguments)


class Trap:
    __new__ = __init__ = __call__ = __setattr__ = __setstate__ = load_state_dict = trap


class TrapDict(dict):
    __new__ = __init__ = __setitem__ = __setattr__ = update = trap


class Finalized:
    __del__ = trap


@pytest.mark.parametrize(
    "name",
    ["planted:Thing", "os:mkdir", "tempfile:TemporaryDirectory"]
    + [f"{__name__}:{one.__name__}" for one in (trap, Trap, TrapDict, Finalized)],
    ids=lambda name: name.partition(":")[2],
)
def test_what_a_checkpoint_names_is_neither_imported_nor_called(seam, tmp_path, monkeypatch, name):
    (tmp_path / "here").mkdir()
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path / "here")
    folder = saved_run(tmp_path / "run", {"a": [np.arange(4)]})
    whole, state = manifest_of(folder), {}
    del whole["items"]["savegame.random"]
    for change in places_for(name):
        forge(folder, whole)
        spoil(folder, change)
        savegame.Checkpoint(folder).verify()  # so it is not for its form that it is refused
        CliRunner().invoke(main, ["show", str(folder)], catch_exceptions=False)
        with contextlib.suppress(savegame.SavegameError):
            savegame.load(folder)
        state["a"] = []
        with contextlib.suppress(savegame.SavegameError):
            resume(tmp_path / "run", state)
        assert not any(type(one) in (Finalized, tempfile.TemporaryDirectory) or one is os.mkdir for one in state["a"])
    assert not CALLED and "planted" not in sys.modules and not os.listdir()


AWKWARD = [
    *("Policy", "policy", "POLICY", "policy~2", "policy.", "policy ", "policy.safetensors", "policy-00000"),
    *("..", ".", "../up", "/etc/name", "a/b", "a\\b", "a_b", "C:", "a\0b", "\n", "manifest.json", "manifest"),
    *("CON", "nul.txt", "rank-0", "é", "e\u0301", "ß", "\ud800", "x" * 5000, "y" + "x" * 5000, "__metadata__", "data"),
]


def assert_plain_files(root, folder):
    paths = [str(path.relative_to(folder)) for path in folder.rglob("*")]
    assert all(map(names.is_safe, paths)) and len({path.lower() for path in paths}) == len(paths)
    assert os.listdir(root) == [folder.name]


@pytest.mark.parametrize("as_items", [True, False], ids=["item names", "keys"])
def test_names_stay_text(seam, tmp_path, as_items):
    def contents(number):
        return {"large": noise(PART_BYTES // 4, number), **{name: np.array([number, 1]) for name in AWKWARD}}

    inner = {name: noise(PART_BYTES // 4, number) for number, name in enumerate(AWKWARD)}
    saved = {name: contents(number) for number, name in enumerate(AWKWARD)} if as_items else {"item": inner}
    checkpoint = savegame.save(tmp_path / "model", saved)
    assert_same(savegame.load(checkpoint.path), saved)
    assert_plain_files(tmp_path, checkpoint.path)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(AWKWARD) | st.text("aA.-~_/2con0", max_size=8), max_size=12))
def test_stems_never_collide(wanted):
    taken = names.TakenNames()
    paths = [names.MANIFEST]
    for name in wanted:
        stem = taken.files.take(name)
        paths += [f"{stem}.safetensors", f"{stem}-00001-of-00002.safetensors", taken.folders.take(name)]
    assert all(map(names.is_safe, paths)) and len({path.lower() for path in paths}) == len(paths)


def test_a_manifest_that_is_no_json(model):
    for data in (b"", b"{}", b"\xff" * 100, b"[1]"):
        replace(model / "manifest.json", data)
        with pytest.raises(savegame.CorruptCheckpointError, match=r"manifest\.json is damaged"):
            savegame.load(model)
