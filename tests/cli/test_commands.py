import collections
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

import savegame
from savegame.cli import main
from tests.support import assert_same, flip_bit, run_code


def command(*words, code=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def answer(*words, code=0):
    return json.loads(command(*words, "--json", code=code))


def steps(run):
    return [checkpoint.step for checkpoint in savegame.Run(run).checkpoints]


@pytest.fixture
def state():
    policy = torch.nn.Linear(2, 2)
    policy.weight.data = torch.tensor([[1.0, 2], [3, 4]])
    policy.bias.data = torch.tensor([3.0, 4])
    return {"policy": policy, "frozen": np.random.default_rng(0).random(10_000), "progress": {"step": 0}}


@pytest.fixture
def run(tmp_path, state):
    with savegame.Checkpointer(tmp_path / "run", state, keep_last=4) as ckpt:
        for step, score in ((10, 1), (20, 5), (30, 2), (40, None)):
            state["progress"]["step"] = step
            ckpt.save(step, score=score)
            state["policy"].bias.data[0] += 5
            state["policy"].weight.data[0, 0] += 0.25
    return tmp_path / "run"


def test_ls(run):
    rows = answer("ls", run)
    assert [(row["step"], row["score"], row["kept"]) for row in rows] == [
        *((10, 1, ["recent"]), (20, 5, ["recent", "best"]), (30, 2, ["recent"]), (40, None, ["newest"]))
    ]
    assert all(row["own_bytes"] < 20_000 and row["bytes"] > 80_000 for row in rows)
    assert "recent, best" in command("ls", run).splitlines()[2]


def test_show(run):
    values = {row["path"]: row for row in answer("show", run, "10")["values"]}
    assert values["policy.weight"] == {
        **{"path": "policy.weight", "dtype": "float32", "shape": [2, 2], "bytes": 16, "nonfinite": 0},
        **{"mean": 2.5, "std": pytest.approx(1.25**0.5), "min": 1, "max": 4},
    }
    assert values["progress.step"]["value"] == 10
    text = command("show", run, "best", "--item", "policy")
    assert "step 20, score 5" in text and "float32[2, 2]" in text and "frozen" not in text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_types_that_numpy_lacks_are_read_as_torch_reads_them(tmp_path, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    savegame.save(tmp_path / "saved", {"policy": {"w": every}})
    command("export", tmp_path / "saved", "-o", tmp_path / "out.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["w"], every.float().numpy())


def test_show_and_diff_take_any_tree(tmp_path):
    def tree(last):
        rows = collections.deque((np.ones(2), None if i % 2 else "text", i) for i in [*range(299), last])
        odd = [np.zeros((0, 2)), np.array(["a"]), np.array(1j), {1, 2}, torch.Size([1]), float("nan"), b"x" * 2000]
        return {"rows": rows, "odd": odd, "table": dict.fromkeys(range(300), 0.5), (1, 2): np.random.default_rng(0)}

    savegame.save(tmp_path / "a", tree(0)), savegame.save(tmp_path / "b", tree(2))
    values = {row["path"]: row for row in answer("show", tmp_path / "a")["values"]}
    assert (values["tree.rows.length"]["value"], values["tree.rows.*.0"]["shape"]) == (300, [300, 2])
    changes = answer("diff", tmp_path / "a", tmp_path / "b")
    assert [row["path"] for row in changes["values"]] == ["tree.rows.digest"]
    assert "same values" in command("diff", tmp_path / "a", tmp_path / "a", "--exit-code")


def test_diff(run, tmp_path):
    changes = answer("diff", run, 10, 20, "--exit-code", code=1)
    assert changes["values"] == [{"path": "progress.step", "a": 10, "b": 20}]
    assert [(row["path"], row["relative"], row["largest"], row["changed"]) for row in changes["arrays"]] == [
        ("policy.bias", 1, 5, 1),
        ("policy.weight", pytest.approx(0.25 / 30**0.5), 0.25, 1),
    ]
    savegame.save(tmp_path / "other", {"policy": torch.nn.Linear(3, 2, bias=False)})
    assert answer("diff", run, "best", tmp_path / "other", "--item", "policy")["structure"] == [
        {"path": "policy.weight", "a": "float32[2, 2]", "b": "float32[2, 3]"},
        {"path": "policy.bias", "a": "float32[2]", "b": "(absent)"},
    ]


def test_verify_names_file_and_item(run):
    assert command("verify", run).count("ok") >= 4
    first, second = savegame.Run(run).checkpoints[:2]
    flip_bit(first.path / "policy.safetensors"), flip_bit(second.path / "manifest.json", 80)
    found = [[(one["file"], one["item"]) for one in row["damage"]] for row in answer("verify", run, code=1)]
    assert found == [[("policy.safetensors", "policy")], [("manifest.json", None)], [], []]
    assert "policy.safetensors (item 'policy')" in command("verify", first.path, code=1)
    assert "manifest.json" in command("verify", second.path, code=1)
    command("verify", run, "latest")


def test_pin_and_prune(run):
    command("pin", run, 10)
    assert [path[-15:] for path in answer("prune", run, "--keep-last", 1, "-n")["deleted"]] == ["000000030-c0003"]
    assert steps(run) == [10, 20, 30, 40]
    assert "Nothing" in command("prune", run)
    command("prune", run, "--keep-last", 1)
    assert steps(run) == [10, 20, 40]
    command("unpin", run, 10)
    command("prune", run, "--max-bytes", "1kB")
    assert steps(run) == [20, 40]


def test_prune_keeps_the_newest_that_verifies(run):
    flip_bit(savegame.Run(run).latest.path / "policy.safetensors")
    command("prune", run, "--keep-last", 1, "--keep-best", 0)
    assert steps(run) == [30, 40]


def test_prune_beside_a_live_writer(run, state):
    with savegame.Checkpointer(run, state, keep_last=None) as ckpt:
        for step in range(ckpt.resume() + 1, 60):
            ckpt.save(step)
            command("prune", run, "--keep-last", 1)
        assert "is being written by" in command("rollback", run, "best", code=1)
    command("verify", run)
    assert steps(run)[0] == 20 and steps(run)[-1] == 59 and len(steps(run)) <= 3


def test_rollback(run, state):
    command("rollback", run, "best")
    assert steps(run) == [10, 20, 30, 40, 20]
    with savegame.Checkpointer(run, state) as ckpt:
        assert ckpt.resume() == state["progress"]["step"] == 20
    flip_bit(savegame.Run(run).at(30).path / "policy.safetensors")
    assert "damaged" in command("rollback", run, 30, code=1)
    assert steps(run) == [10, 20, 30, 40, 20]


def test_export(run, tmp_path):
    expected = dict(savegame.Run(run).best.load("policy"))
    for name in ("out.safetensors", "out.pt", "out.npz"):
        command("export", run, "best", "-o", tmp_path / name)
    assert_same(dict(torch.load(tmp_path / "out.pt")), expected)
    for key, tensor in expected.items():
        assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors")[key], tensor)
        assert_same(np.load(tmp_path / "out.npz")[key], tensor.numpy())
    assert "--overwrite" in command("export", run, "-o", tmp_path / "out.pt", code=1)


def test_import_a_file_and_a_folder(tmp_path, state):
    source, weights = tmp_path / "old", state["policy"].state_dict()
    (source / "checkpoint-5").mkdir(parents=True)
    torch.save({"policy": weights, "step": 7}, source / "model_7.pt")
    safetensors.torch.save_file(weights, source / "checkpoint-5/model.safetensors")
    (source / "checkpoint-5/trainer_state.json").write_text('{"global_step": 5}')
    (source / "notes.txt").write_text("no checkpoint")
    command("import", source / "model_7.pt", tmp_path / "one")
    assert_same(savegame.load(tmp_path / "one"), {"policy": weights, "step": 7})
    (source / "broken.pt").write_text("<html><title>404</title>")
    assert "HTML page" in command("import", source, tmp_path / "all", code=1)
    assert sorted(os.listdir(tmp_path / "all")) == ["checkpoint-5", "model_7"]
    assert savegame.load(tmp_path / "all/checkpoint-5", "trainer_state.global_step") == 5


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        ("ls RUN/missing", 1, "does not exist"),
        ("ls RUN/step-000000010-c0001", 2, "is one checkpoint"),
        ("show RUN 15", 1, "It has: 10, 20, 30, 40"),
        ("show RUN newest", 2, '"latest", "best" or a step'),
        ("show RUN --item actor", 1, "Its items are: policy, frozen, progress"),
        ("verify RUN/marks", 1, "holds no checkpoint"),
        ("diff RUN", 2, "two checkpoints"),
        ("rollback RUN", 2, "Say where to"),
        ("prune RUN --max-bytes lots", 1, "must be a size"),
        ("prune file://RUN", 2, "only read"),
        ("export RUN -o RUN/out.txt", 2, "must end in"),
        ("export RUN --item progress -o RUN/out.npz", 1, "no arrays"),
    ],
)
def test_user_errors(run, words, code, text):
    assert text in command(*(word.replace("RUN", str(run)) for word in words.split()), code=code)


def test_names_stay_text_in_the_terminal(tmp_path):
    savegame.save(tmp_path / "saved", {"\x1b[2J[bold]": {"a\nb": "\x1b]0;title\x07"}})
    text = command("show", tmp_path / "saved")
    assert r"\x1b[2J[bold].a\nb" in text and r"\x1b]0;title\x07" in text
    assert "\x1b" not in command("show", tmp_path / "saved", "--item", "other", code=1)


def test_reading_commands_need_no_torch(run, tmp_path):
    code = """
        import sys
        from savegame.cli import main
        for words in (["ls"], ["show"], ["verify"], ["diff", "10", "20"], ["export", "-o", sys.argv[2]]):
            main([words[0], sys.argv[1], *words[1:]], standalone_mode=False)
        assert "torch" not in sys.modules
    """
    run_code(code, run, tmp_path / "out.safetensors")


def test_looking_at_a_run_imports_no_code_for_training(run):
    code = """
        import sys
        from savegame.cli import main
        for word in ("ls", "show", "verify"):
            main([word, sys.argv[1]], standalone_mode=False)
        print([name for name in sys.modules if name.startswith(("savegame.state", "savegame.loop", "rich"))])
    """
    assert run_code(code, run).stdout.splitlines()[-1] == "[]"


def test_a_terminal_gets_a_progress_bar(run):
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "savegame", "verify", run]
    subprocess.run(words, stdout=subprocess.DEVNULL, stderr=theirs, check=True, env={**os.environ, "TERM": "xterm"})
    assert b"Verifying" in os.read(ours, 10_000)
    os.close(ours), os.close(theirs)
