import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import gzip
import io
import json
import os
import pickle
import random
import sys
import tarfile
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import savegame
from savegame import CorruptCheckpointError, Record, read_foreign
from tests.support import assert_same, flip_bit, run_code


def plain_values():
    grid = np.arange(24.0).reshape(2, 3, 4)
    return {
        "scalars": [None, True, 1 << 100, -0.0, float("inf"), "é", b"\xff\x00", b"", bytearray(b"ab"), 1j],
        "containers": [(), (1, [2]), {1, 2}, frozenset({3}), {4: {(5, 6): 7}}, collections.deque([1], 5)],
        "dicts": [collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.defaultdict(list, a=[1])],
        "small": [
            range(3),
            slice(1, 2),
            Path("a/b"),
            uuid.UUID(int=5),
            decimal.Decimal("1.5"),
            fractions.Fraction(1, 3),
        ],
        "times": [datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.timezone.utc), datetime.timedelta(3)],
        "arrays": [grid, grid.T, grid.transpose(1, 0, 2), grid.astype(">f4"), np.array(3), np.zeros((0, 2), bool)],
        "odd arrays": [np.array(["ab", "c"]), np.array([1], "M8[ms]"), np.ones(2, [("a", "i1"), ("b", "f8", 2)])],
        "objects": np.array([{"a": 1}, None], object),
        "numpy": [np.float32(1.5), np.int64(2), np.bool_(True), np.dtype("uint8"), np.float32],
    }


def torch_values():
    grid = torch.arange(24.0).reshape(2, 3, 4)
    dtypes = [torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.int64, torch.bool, torch.complex64]
    return {
        "state": torch.nn.BatchNorm1d(2).state_dict(),
        "views": [grid, grid[1], grid.permute(2, 0, 1), grid[:, :0], torch.empty(0), torch.tensor(2)],
        "dtypes": [grid.to(dtype) for dtype in dtypes],
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "small": [torch.Size([1, 2]), torch.device("cuda:1"), torch.float16],
    }


def through_savegame(tree, tmp_path):
    savegame.save(tmp_path / "imported", tree, overwrite=True)
    return savegame.load(tmp_path / "imported")


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_every_protocol(tmp_path, protocol):
    values = {**plain_values(), **torch_values()}
    (tmp_path / "x").write_bytes(pickle.dumps(values, protocol))
    tree = read_foreign(tmp_path / "x")
    assert_same(tree, values)
    assert tree["arrays"][0].flags.writeable and tree["dicts"][2].default_factory is list
    assert_same(through_savegame(tree, tmp_path), values)


@pytest.mark.parametrize("new", [True, False])
def test_torch_files_whatever_their_name(tmp_path, new):
    values = {**plain_values(), **torch_values()}
    torch.save(values, tmp_path / "x.npz", _use_new_zipfile_serialization=new)
    tree = read_foreign(tmp_path / "x.npz")
    assert_same(tree, values)
    assert tree["state"]._metadata == values["state"]._metadata and tree["parameter"].requires_grad
    assert tree["views"][1].data_ptr() == tree["views"][0][1].data_ptr()
    assert_same(through_savegame(tree, tmp_path), values)


@pytest.mark.filterwarnings("ignore")
def test_rarer_tensors(tmp_path):
    dense, marked = torch.eye(3), torch.ones(2)
    marked.note = "an attribute"
    plain = {"float8": dense.to(torch.float8_e4m3fn), "uint16": dense.to(torch.uint16), "marked": marked}
    rare = {
        "conjugate": torch.tensor([1j]).conj(),
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "meta": torch.empty(2, device="meta"),
        "quantized": torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
        "generator": torch.Generator(),
    }
    torch.save({**plain, **rare}, tmp_path / "x")
    tree = through_savegame(read_foreign(tmp_path / "x"), tmp_path)
    assert_same({key: tree[key] for key in plain}, plain)
    assert tree["conjugate"].item() == -1j and torch.equal(tree["coo"].to_dense(), dense)
    assert all(type(tree[key]) is Record for key in ("csr", "meta", "quantized", "generator"))
    assert tree["quantized"][0].tolist() == (2 * dense).flatten().tolist()


@pytest.mark.parametrize("new", [True, False])
def test_a_file_whose_storages_name_a_gpu_opens_on_the_cpu(tmp_path, monkeypatch, new):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    torch.save({"w": torch.ones(2)}, tmp_path / "x", _use_new_zipfile_serialization=new)
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(tmp_path / "x")
    assert_same(read_foreign(tmp_path / "x"), {"w": torch.ones(2)})


def test_a_torch_file_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(2), tmp_path / "x")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(read_foreign(tmp_path / "x"), torch.ones(2))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_and_npy(tmp_path, save):
    arrays = {"a/b": np.eye(2).T, "data": np.array(3), "config": np.array({"lr": 0.1}, object)}
    save(tmp_path / "x.npz", **arrays)
    np.save(tmp_path / "y.npy", arrays["config"])
    assert_same(read_foreign((tmp_path / "x.npz").rename(tmp_path / "x.pt")), arrays)
    assert_same(read_foreign(tmp_path / "y.npy"), arrays["config"])


def test_safetensors_with_tied_weights(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).bfloat16()
    model[1].weight = model[0].weight
    model.register_buffer("nothing", torch.empty(0, 2))
    safetensors.torch.save_model(model, tmp_path / "x.bin")
    assert_same(dict(sorted(read_foreign(tmp_path / "x.bin").items())), dict(sorted(model.state_dict().items())))


def test_several_pickles_in_a_row(tmp_path):
    (tmp_path / "x").write_bytes(pickle.dumps({"a": 1}) + pickle.dumps([2]))
    assert read_foreign(tmp_path / "x") == [{"a": 1}, [2]]


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float


class Config(dict):
    pass


class Node:
    def __init__(self, parent=None):
        self.parent, self.children = parent, []


Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def importable(monkeypatch):
    """pickle finds a class by importing its module."""
    monkeypatch.setitem(sys.modules, __name__, sys.modules.get(__name__) or argparse.Namespace(**globals()))


@pytest.mark.parametrize("protocol", [2, 5])
def test_unknown_classes_become_records_that_can_be_saved(tmp_path, protocol, importable):
    root = Node()
    root.children.append(Node(root))
    values = {
        "mode": Mode.FAST,
        "slotted": Slotted(0.5),
        "config": Config(a=1),
        "pair": Pair(1, 2),
        "tree": root,
        "by identity": {Node(): 1, Node(): 2},
        "class": torch.nn.Tanh,
        "args": argparse.Namespace(seed=3),
        "others": [np.random.default_rng(0), np.random.RandomState(0), random.Random(0), np.dtype(object), len],
    }
    (tmp_path / "x").write_bytes(pickle.dumps(values, protocol))
    tree = read_foreign(tmp_path / "x")
    assert tree["slotted"] == Record(f"{__name__}:Slotted", {"rate": 0.5})
    for found in (tree, through_savegame(tree, tmp_path)):
        assert (found["mode"].value, found["slotted"].rate, list(found["pair"])) == ("fast", 0.5, [1, 2])
        assert found["config"] == {"a": 1} and found["args"] == argparse.Namespace(seed=3)
        assert found["tree"].children[0].parent.type_name == "savegame:Cycle"
        assert [value for _, value in found["by identity"]] == [1, 2]
        assert found["class"].type_name == "torch.nn.modules.activation:Tanh"


class Calls:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def test_a_pickle_that_would_create_a_file_does_not(tmp_path):
    target = tmp_path / "created"
    touch = Calls(io.FileIO, (str(target), "w"))
    pickle.loads(pickle.dumps(touch)).close()
    assert target.exists()  # so the test would notice
    target.unlink()
    variants = [
        touch,
        Calls(os.mkdir, (str(target),)),
        Calls(eval, (f"open({str(target)!r}, 'w')",)),
        Calls(Path.touch, (target,)),
        Calls(target.touch, ()),
        Calls(pickle.loads, (pickle.dumps(touch),)),
        Calls(torch.storage._load_from_bytes, (pickle.dumps(touch),)),
        Calls(torch._tensor._rebuild_from_type_v2, (io.FileIO, torch.Tensor, (str(target), "w"), {})),
        collections.OrderedDict(inner=touch),
    ]
    for variant in variants:
        files = [io.BytesIO() for _ in range(4)]
        pickle.dump([variant], files[0])
        torch.save(variant, files[1])
        torch.save(variant, files[2], _use_new_zipfile_serialization=False)
        np.savez(files[3], x=np.array([variant, None], object))
        for file in files:
            (tmp_path / "x").write_bytes(file.getvalue())
            tree = read_foreign(tmp_path / "x")
            assert "Record[" in repr(tree)
            through_savegame(tree, tmp_path)
            assert not target.exists()


def test_no_module_is_imported_and_numpy_files_need_no_torch(tmp_path):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    (tmp_path / "x").write_bytes(b"cplanted\nThing\n(tR.")
    np.savez(tmp_path / "y.npz", a=np.ones(2))
    code = """
        import sys, savegame
        assert savegame.read_foreign("x").type_name == "planted:Thing"
        assert savegame.read_foreign("y.npz")["a"].sum() == 2 and "torch" not in sys.modules
    """
    run_code(code, cwd=tmp_path)


def tar_bytes():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model"))
    return file.getvalue()


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer.*git lfs pull"),
        (b"/annex/objects/SHA256E-s12--00.pt\n", "git-annex pointer"),
        (b"\n<!DOCTYPE html><html><head><title>404 {Not} Found</title>", r"HTML page \('404 \{Not\} Found'\)"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "XML document.*AccessDenied"),
        (b'{"error": "Entry not found"}', "is text.*Entry not found"),
        (b"(see the README).\n", "is text"),
        (bytes(5000), "filled with zeros"),
        (gzip.compress(b"x", mtime=0), "gzip archive"),
        (tar_bytes(), "tar archive"),
        (b"\x89HDF\r\n", "HDF5"),
        (b"\x93\x01\x02\xff", "no format that savegame knows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_checkpoint_is_called_by_its_name(tmp_path, content, message):
    (tmp_path / "model.pt").write_bytes(content)
    for path in (tmp_path / "model.pt", tmp_path):
        with pytest.raises(CorruptCheckpointError, match=f"model.pt .*{message}"):
            read_foreign(path)


STATE = {"weight": torch.arange(64.0), "bias": torch.ones(3)}
WRITERS = {
    "torch": lambda file: torch.save(STATE, file),
    "old torch": lambda file: torch.save(STATE, file, _use_new_zipfile_serialization=False),
    "pickle": lambda file: pickle.dump({"a": np.arange(64.0), "b": datetime.date(2024, 1, 2)}, file, 5),
    "safetensors": lambda file: file.write(safetensors.torch.save(STATE)),
    "npz": lambda file: np.savez_compressed(file, a=np.arange(64.0)),
    "npy": lambda file: np.save(file, np.arange(64.0)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITERS)
def test_damage_is_always_a_savegame_error(tmp_path, name):
    WRITERS[name](file := io.BytesIO())
    data, path = file.getvalue(), tmp_path / "x"
    for length in range(16, len(data), 11):
        path.write_bytes(data[:length])
        with pytest.raises(CorruptCheckpointError, match="x is a damaged"):
            read_foreign(path)
    chance, refused = random.Random(0), 0
    for _ in range(300):
        changed = bytearray(data)
        changed[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(changed)
        try:
            read_foreign(path)
        except savegame.SavegameError:
            refused += 1
    assert refused  # the rest hit padding, or data in a format that has no checksum


def test_a_flipped_bit_in_a_tensor_is_found(tmp_path):
    torch.save(STATE, tmp_path / "x")
    flip_bit(tmp_path / "x", (tmp_path / "x").read_bytes().index(STATE["weight"].numpy().tobytes()) + 100)
    with pytest.raises(CorruptCheckpointError, match=r"damaged torch.save file: Bad CRC"):
        read_foreign(tmp_path / "x")


def test_a_tensor_cannot_reach_past_its_storage(tmp_path):
    rebuild, (storage, *_) = torch.ones(2).__reduce_ex__(2)
    torch.save(Calls(rebuild, (storage, 0, (1000,), (1,), False, {})), tmp_path / "x")
    with pytest.raises(CorruptCheckpointError, match="out of bounds"):
        read_foreign(tmp_path / "x")


def test_shards_that_are_missing_or_elsewhere(tmp_path):
    safetensors.torch.save_file(STATE, tmp_path / "a.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    for shard, key, message in [
        ("b.safetensors", "bias", "b.safetensors, which is missing"),
        ("../a.safetensors", "bias", "not in its own folder"),
        ("a.safetensors", "scale", "does not hold it"),
    ]:
        index.write_text(json.dumps({"weight_map": {"weight": "a.safetensors", key: shard}}))
        with pytest.raises(CorruptCheckpointError, match=message):
            read_foreign(tmp_path)


def test_paths_that_hold_nothing_foreign(tmp_path):
    with zipfile.ZipFile(tmp_path / "ppo.zip", "w") as archive:
        archive.writestr("notes.txt", "hello")
    with pytest.raises(CorruptCheckpointError, match=r"no checkpoint in it: notes.txt"):
        read_foreign(tmp_path / "ppo.zip")
    with pytest.raises(savegame.CheckpointNotFoundError, match=r"Did you mean ppo.zip"):
        read_foreign(tmp_path / "ppo")
    (tmp_path / "empty").mkdir()
    with pytest.raises(savegame.CheckpointNotFoundError, match="holds no checkpoint"):
        read_foreign(tmp_path / "empty")
    (tmp_path / "empty" / "__0_0.distcp").touch()
    with pytest.raises(savegame.UnsupportedValueError, match="dcp_to_torch"):
        read_foreign(tmp_path / "empty")
    savegame.save(tmp_path / "ours", {"a": 1})
    with pytest.raises(savegame.SavegameError, match=r"savegame.load\(\)"):
        read_foreign(tmp_path / "ours")
