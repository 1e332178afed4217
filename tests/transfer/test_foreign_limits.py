"""Valid files that are read in part or not at all: nothing is dropped in silence, and none is called damaged."""

import collections
import io
import json
import pickle
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn

import savegame
from savegame import CorruptCheckpointError, UnsupportedValueError, read_foreign
from savegame.cli import main
from savegame.format import limits
from tests.support import assert_same, run_code

pytestmark = pytest.mark.filterwarnings("ignore")


def policy():
    return nn.Sequential(nn.Linear(4, 8), nn.ELU(), nn.Linear(8, 2)).eval()


def refusal(path):
    with pytest.raises(UnsupportedValueError) as caught:
        read_foreign(path)
    assert "damaged" not in str(caught.value) and str(caught.value).count(str(path)) == 1
    return str(caught.value)


@pytest.mark.parametrize("method", ["save", "_save_for_lite_interpreter"])
def test_a_frozen_policy_keeps_its_weights_in_constants(tmp_path, method):
    net = policy()
    getattr(torch.jit.freeze(torch.jit.script(net)), method)(str(tmp_path / "x"), _extra_files={"env.yaml": "dt: 1"})
    result = CliRunner().invoke(main, ["import", str(tmp_path / "x"), str(tmp_path / "out")])
    assert result.exit_code == 0 and "extra/env.yaml, its TorchScript code." in result.output
    for tree in (read_foreign(tmp_path / "x"), savegame.load(tmp_path / "out")):
        assert_same(tree.CONSTANTS, {f"c{i}": weight for i, weight in enumerate(net.state_dict().values())})


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = policy(), torch.tensor([2.0, 3.0])

    def forward(self, x):
        return self.net(x) * self.scale


def test_a_traced_policy_has_weights_and_constants(tmp_path):
    old, new = Scaled(), Scaled()
    torch.jit.trace(old, torch.ones(1, 4)).save(tmp_path / "x")
    assert_same(read_foreign(tmp_path / "x").CONSTANTS, {"c0": old.scale})
    report = savegame.warm_start(new, tmp_path / "x")
    assert report.unexpected == ["CONSTANTS.c0"] and "its TorchScript code" in str(report)
    assert_same(new.state_dict(), old.state_dict())


def marked(tensor):
    tensor.unit = "rad"
    return tensor


def twice(write):
    return lambda file: (write(file), write(file))


def zipped(file, **members):
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


LEFT_OUT = {
    "the attribute 'unit' of tensors": lambda file: torch.save(marked(torch.ones(1)), file),
    "attribute 'unit'": lambda file: torch.save(marked(nn.Parameter(torch.ones(1))), file),
    "the metadata 'step'": lambda file: file.write(safetensors.torch.save({"w": torch.ones(1)}, {"step": "7"})),
    "after its first array": twice(lambda file: np.save(file, np.ones(2))),
    "after its first object": twice(lambda file: torch.save(1, file, _use_new_zipfile_serialization=False)),
    "before its last archive": twice(lambda file: torch.save(torch.ones(1), file)),
    "the factory of a defaultdict": lambda file: pickle.dump(collections.defaultdict(policy), file),
    "policy.onnx": lambda file: zipped(file, **{"a.pkl": pickle.dumps(1), "policy.onnx": b"\x08\x07"}),
}


@pytest.mark.parametrize("text", LEFT_OUT)
def test_what_is_left_out_of_a_file_is_named(tmp_path, caplog, monkeypatch, text):
    monkeypatch.setitem(sys.modules, __name__, sys.modules.get(__name__) or type("Module", (), globals()))
    with (tmp_path / "x").open("wb") as file:
        LEFT_OUT[text](file)
    read_foreign(tmp_path / "x")
    (warning,) = caplog.messages
    assert warning.startswith(f"Left out of {tmp_path / 'x'}: ") and text in warning


def test_a_folder(tmp_path, caplog):
    folder, weights = tmp_path / "old", policy().state_dict()
    folder.mkdir()
    torch.save(weights, folder / "a.pt")
    safetensors.torch.save_file(weights, folder / "b.safetensors", {"format": "pt"})
    (folder / "result.json").write_text('{"step": 1}\n{"step": 2}\n')
    (folder / "config.json").write_text('{"lr": 1}', "utf-8-sig")
    tree = read_foreign(folder)
    assert (tree["result"], tree["config"], caplog.messages) == ([{"step": 1}, {"step": 2}], {"lr": 1}, [])
    (folder / "video.mp4").write_bytes(b"\0\0\0\x18ftyp")
    (folder / "last").symlink_to(tmp_path)
    read_foreign(folder)
    assert caplog.messages == [f"Left out of {folder}: last (a link to a folder), video.mp4."]
    assert "result.json, video.mp4." in CliRunner().invoke(main, ["import", str(folder), str(tmp_path / "new")]).output


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_too_large_for_the_processs_limit(tmp_path):
    zeros = np.zeros(80_000_000, np.uint8)
    np.savez_compressed(tmp_path / "a.npz", a=zeros)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(zeros))
    code = """
        import resource, savegame
        read = savegame.read_foreign
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 40_000_000, -1))
        for name in ("a.npz", "a.pkl"):
            try:
                read(name)
            except savegame.UnsupportedValueError as error:
                print(error)
    """
    lines = run_code(code, cwd=tmp_path).stdout.splitlines()
    assert ["too large for the memory" in line and "80 MB" in line for line in lines] == [True, True]


@pytest.mark.parametrize("write", [torch.save, safetensors.torch.save_file])
def test_too_large_for_the_machine(tmp_path, monkeypatch, write):
    write({"w": torch.ones(10_000)}, tmp_path / "x")
    monkeypatch.setattr(limits, "memory_bytes", lambda: 20_000)
    assert "too large for the memory" in refusal(tmp_path / "x")


def test_a_damaged_length_is_not_taken_for_a_want_of_memory(tmp_path):
    np.save(file := io.BytesIO(), np.ones(2))
    array = file.getvalue().replace(b"(2,), }" + b" " * 14, b"(200000000000000,), }")
    for data in (array, b"\x80\x04\x8e" + (1 << 50).to_bytes(8, "little") + b"."):
        (tmp_path / "x").write_bytes(data)
        with pytest.raises(CorruptCheckpointError, match="ends too early"):
            read_foreign(tmp_path / "x")


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2])
def test_a_newer_safetensors_dtype(tmp_path, dtype):
    safetensors.torch.save_file({"scale": torch.ones(2, dtype=torch.uint8).view(dtype)}, tmp_path / "x")
    assert "scale has the safetensors dtype F" in refusal(tmp_path / "x")


def test_torchs_other_archives(tmp_path):
    torch.export.save(torch.export.export(policy(), (torch.ones(1, 4),)), tmp_path / "x.pt2")
    assert "torch.export.load" in refusal(tmp_path / "x.pt2")
    with torch.package.PackageExporter(tmp_path / "y.pt") as package:
        package.extern("**")
        package.save_pickle("model", "model.pkl", policy())
    assert "PackageImporter" in refusal(tmp_path / "y.pt")


def test_valid_pickles_that_cannot_be_read(tmp_path):
    path = tmp_path / "x"
    path.write_bytes(pickle.dumps(np.ones(2), 5, buffer_callback=lambda buffer: None))
    assert "out of band" in refusal(path)
    path.write_bytes(b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}b\xff\xff.")
    assert "joblib.load" in refusal(path)
    path.write_bytes(b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".")
    assert "recursion limit" in refusal(path)


def test_a_dtype_with_many_fields(tmp_path):
    rows = np.zeros(1, [(f"joint_{index}", "f4") for index in range(1000)])
    np.save(tmp_path / "x.npy", rows)
    assert_same(read_foreign(tmp_path / "x.npy"), rows)


def doubled(depth):
    value = [1]
    for _ in range(depth):
        value = [value, value]
    return value


EXPANDING = {
    "lists": (lambda: doubled(40), "10,000,000 values"),
    "tensor": (lambda: torch.zeros(1, dtype=torch.uint8).expand(1 << 36), "4 GB"),
    "repeated array": (lambda: [np.zeros(100_000)] * 10_000, "4 GB"),
    "repeated text": (lambda: ["x" * 1_000_000] * 10_000, "4 GB"),
}


@pytest.mark.parametrize("name", EXPANDING)
def test_a_file_that_expands_past_the_limit(tmp_path, name):
    make, limit = EXPANDING[name]
    torch.save({"policy": {"weight": make()}}, tmp_path / "x")
    assert f"expands past {limit}" in refusal(tmp_path / "x")
    with pytest.raises(UnsupportedValueError, match="expands past"):
        savegame.warm_start(policy(), tmp_path / "x")
    result = CliRunner().invoke(main, ["import", str(tmp_path / "x"), str(tmp_path / "out"), "--json"])
    assert result.exit_code == 1 and "expands past" in json.loads(result.output)[0]["error"]


def test_ordinary_sharing_is_within_the_limit(tmp_path):
    frames = torch.zeros(1000, 64)
    values = {"lists": doubled(15), "stacks": frames.unfold(0, 500, 1), "mask": torch.ones(1).expand(4096, 4096)}
    torch.save(values, tmp_path / "x")
    tree = read_foreign(tmp_path / "x")
    assert tree["lists"][0] is tree["lists"][1] and tree["stacks"].shape == (501, 64, 500)
