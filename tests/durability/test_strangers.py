"""Checkpoints that are malformed on purpose, and names that would make bad paths."""

import json
import os
import re
import shutil

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import savegame
from savegame.format import limits, names, nodes
from tests.durability.forgery import forge, forge_file, manifest_of, replace
from tests.durability.workload import PART_BYTES, noise, resumed
from tests.support import assert_same, run_code


@pytest.fixture
def model(seam, tmp_path):
    return savegame.save(tmp_path / "model", {"a": np.arange(4), "b": np.ones(2 * PART_BYTES, np.uint8)}).path


def nested(depth):
    return b"[" * depth + b"]" * depth


def tree(node):
    return lambda folder, raw: raw["items"]["a"].update(tree=node)


def array(item="a", **fields):
    return lambda folder, raw: raw["items"][item]["arrays"][0].update(fields)


def uneven(*sizes, **fields):
    def change(folder, raw):
        array("b", part_sizes=sizes, **fields)(folder, raw)
        del raw["items"]["b"]["arrays"][0]["part_bytes"]

    return change


def text_for_tree(text):
    def change(folder, raw):
        raw["items"]["a"]["tree"] = "here"
        return json.dumps(raw).encode().replace(b'"here"', text())

    return change


def header(text, claimed=None):
    def change(folder, raw):
        data = text()
        forge_file(folder, raw["items"]["a"]["files"][0], (claimed or len(data)).to_bytes(8, "little") + data)

    return change


def zstd_bomb(folder, raw):
    entry = raw["items"]["b"]["files"][0]
    packer = zstandard.ZstdCompressor(level=1).compressobj()
    whole, zeros = zstandard.decompress((folder / entry["path"]).read_bytes()), bytes(1 << 24)
    forge_file(folder, entry, b"".join([*map(packer.compress, [whole, *[zeros] * 64]), packer.flush()]))


def huge_manifest(folder, raw):
    forge(folder, raw)
    os.truncate(folder / "manifest.json", 1 << 36)
    return False


def columns(of, count, inner):
    return {"t": "columns", "of": of, "n": count, "v": inner}


def value(name, inner):
    return {"t": "value", "class": name, "v": inner}


ENDLESS = value("range", [0, 10**12, 1])
TERABYTES = {"shape": [1 << 41], "part_bytes": limits.PART_BYTES}
BOMBS = {
    "a manifest of 64 GiB": (huge_manifest, "at most 128 MiB"),
    "ten million lists": (text_for_tree(lambda: b"[" + b"[]," * limits.JSON_TOKENS + b"0]"), "more than 10,000,000"),
    "deep nesting": (text_for_tree(lambda: nested(200)), "nests deeper than 64"),
    "bottomless nesting": (text_for_tree(lambda: nested(10**6)), "manifest.json is damaged"),
    "an array larger than its file": (array(shape=[1 << 30]), "larger than its file"),
    "an array past the limit": (array(shape=[1 << 40, 1 << 40]), "declares"),
    "an element of gigabytes": (array(dtype='"V2000000000"'), "larger than its file"),
    "pickled elements": (array(dtype='"O"'), "unknown kind or dtype"),
    "too many dimensions": (array(shape=[1] * 100), "impossible shape"),
    "a part past the limit": (array("b", shape=[1 << 41], part_bytes=1 << 40), "impossible part size"),
    "an uneven part past the limit": (
        uneven(1 << 40, PART_BYTES, shape=[(1 << 40) + PART_BYTES]),
        "impossible part size",
    ),
    "a part of less than nothing": (uneven(3 * PART_BYTES, -PART_BYTES), "impossible part size"),
    "parts that leave a gap": (uneven(PART_BYTES, 1), "do not fill it exactly"),
    "more sizes than parts": (uneven(PART_BYTES, 1, PART_BYTES - 1), "wrong number of parts"),
    "terabytes of zeros": (array("b", **TERABYTES, parts=[None] * (1 << 18)), "needs .* of memory"),
    "terabytes from one file": (array("b", **TERABYTES, parts=[0] * (1 << 18)), "needs .* of memory"),
    "a part that unpacks to a gigabyte": (zstd_bomb, "longer than its tensor"),
    "a header that claims an exabyte": (header(lambda: b" " * 64, 1 << 60), "header claims"),
    "a header of ten million lists": (header(lambda: b"[" + b"[]," * limits.JSON_TOKENS + b"0]"), "more than"),
    "a bottomless header": (header(lambda: nested(10**6)), "not JSON"),
    "a trillion rows": (tree(columns("none", 10**12, None)), "the limit is 100,000,000"),
    "many long columns": (tree(columns("list", 10**8, [columns("none", 10**8, None)] * 20_000)), "machine's memory"),
    "a range as a list": (tree({"t": "list", "v": ENDLESS}), "contradicts"),
    "a range as a column": (tree(columns("scalars", 5, ENDLESS)), "contradicts"),
    "a range as arguments": (tree(value("complex", ENDLESS)), "a range is in the place"),
    "a step past the limit": (lambda folder, raw: raw.update(step=10**400), "out of range"),
    "a newer version": (lambda folder, raw: raw.update(version=99, items=None), "version 99.*Upgrade savegame"),
}
UNDER_A_CAP = """
import json, resource, sys, time
import savegame
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
for path in sys.argv[1:]:
    try:
        savegame.load(path)
        print("null")
    except savegame.SavegameError as error:
        print(json.dumps(str(error)))
"""


def test_bombs_are_refused_for_the_right_reason_within_256_mib(model, tmp_path):
    folders = [shutil.copytree(model, tmp_path / str(number)) for number in range(len(BOMBS))]
    for folder, (change, _) in zip(folders, BOMBS.values(), strict=True):
        raw = manifest_of(folder)
        if (text := change(folder, raw)) is not False:
            forge(folder, text or raw)
    messages = map(json.loads, run_code(UNDER_A_CAP, *folders, MALLOC_ARENA_MAX="1").stdout.splitlines())
    found = dict(zip(BOMBS, messages, strict=True))
    for folder in folders:
        shutil.rmtree(folder)
    assert {name: text for name, text in found.items() if not re.search(BOMBS[name][1], text or "")} == {}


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
    with savegame.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(1)
    folder = savegame.Run(tmp_path).latest.path
    raw = manifest_of(folder)
    for node in nodes.walk(raw["items"][item]["tree"]):
        for key in {"pos", "buffer_pos"} & set(node.get("k", ())):
            node["v"][node["k"].index(key)] = 700
    forge(folder, raw)
    with pytest.raises(savegame.SavegameError, match="out of range"), savegame.Checkpointer(tmp_path, state) as ckpt:
        ckpt.resume()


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
    taken = names.Names()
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
