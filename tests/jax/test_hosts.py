"""JAX on several processes. They are real ones, joined by `jax.distributed` over loopback."""

import json
import re
import shutil
import signal
import sys

import pytest

import savegame
from benchmarks import jax_loopback
from savegame.format import envelope
from tests.jax import on_two_hosts
from tests.support import ROOT, run_code, script_environment

SCRIPT, EDITED = (ROOT / "tests/jax/scripts" / name for name in ("on_hosts.py", "on_hosts_edited.py"))


class Launcher:
    """Its launches share their compiled code."""

    def __init__(self, folder):
        cache = {"JAX_COMPILATION_CACHE_DIR": str(folder), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        self._environment = script_environment(**cache)

    def __call__(self, *words, count=2, devices=2, codes=None, **environment):
        """Return each process's output."""
        ended = jax_loopback.launch([sys.executable, *words], count, self._environment | environment, devices=devices)
        assert [one.code for one in ended] == (codes or [0] * count), "\n".join(one.output for one in ended)
        return [one.output for one in ended]


def shown(output, label):
    return json.loads(re.search(rf"^{label} (.*)", output, re.MULTILINE)[1])


def assert_resumed(outputs, step, straight):
    assert re.search(rf"resuming \S+ from step {step}\n", outputs[0]), outputs[0]
    assert shown(outputs[0], "end") == shown(outputs[1], "end") == shown(straight, "end")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("compiled"))


def test_scenarios_on_two_processes(launch, tmp_path):
    launch(on_two_hosts.__file__, tmp_path)
    paths = [tmp_path / f"{name}.{rank}.json" for name in on_two_hosts.SCENARIOS for rank in (0, 1)]
    failures = [f"{path.stem}:\n{text}" for path in paths if (text := json.loads(path.read_text()))]
    assert paths and not failures, "\n".join(failures)


def test_runs_that_are_stopped_end_as_a_straight_one_does(launch, tmp_path):
    straight, killed = launch(SCRIPT)[0], [-signal.SIGKILL] * 2
    assert len(shown(straight, "end")) > 8

    # One process is killed in the middle of the save of step 8.
    listed = EDITED, "checkpointer", tmp_path / "listed"
    launch(*listed, FAULT="saving 8", codes=killed)
    assert list(listed[2].glob(".writing-*-1/rank-1/*")) and savegame.Run(listed[2]).latest.step == 4
    assert_resumed(launch(*listed), 4, straight)
    assert savegame.Run(listed[2]).latest.final and not list(listed[2].glob(".writing-*"))

    unedited = "-m", "savegame", "run", tmp_path / "unedited", "--every", 4, "--", sys.executable, SCRIPT
    launch(*unedited, FAULT="SIGKILL 7", codes=killed)
    assert_resumed(launch(*unedited), 4, straight)

    found = EDITED, "resumable", tmp_path / "found"
    launch(*found, FAULT="SIGTERM 6", codes=[143, 143])
    step = savegame.Run(found[2]).latest.step
    assert 6 <= step < 12  # JAX lets process 0 run ahead
    assert_resumed(launch(*found), step, straight)


def test_a_run_goes_from_one_process_to_three_to_two_and_back(launch, tmp_path):
    found, before = (EDITED, "resumable", tmp_path / "run"), None
    for count, devices, stop in (1, 4, 2), (3, 1, 5), (2, 2, 8), (1, 2, 11):
        outputs = launch(*found, count=count, devices=devices, STOP=str(stop))
        if before is not None:
            assert re.search(rf"ranks: \d -> {count}", outputs[0]), outputs[0]
            assert all(shown(output, "before") == shown(before, "end") for output in outputs)
        before = outputs[0]
        if count == 3:
            shutil.copytree(savegame.Run(found[2]).latest.path, tmp_path / "of_three")
    assert_readers_see_whole_arrays(tmp_path / "of_three")


def assert_readers_see_whole_arrays(path):
    code = """
        import sys, savegame
        checkpoint = savegame.Checkpoint(sys.argv[1])
        first, last = (checkpoint.load("loop.carry.params", rank=rank) for rank in (0, 2))
        assert first["hidden"].shape == (12, 64) and all((first[name] == last[name]).all() for name in first)
        assert "jax" not in sys.modules
        checkpoint.verify()
    """
    run_code(code, path)
    manifest = path / "manifest.json"
    fields = {name: value for name, value in json.loads(manifest.read_bytes()).items() if name != "hash"}
    next(spec for spec in fields["ranks"][2]["loop"]["arrays"] if "shared" in spec)["shared"] = 99
    manifest.chmod(0o644)
    manifest.write_bytes(envelope.seal(json.dumps(fields, separators=(",", ":")).encode())[0])
    with pytest.raises(savegame.CorruptCheckpointError, match="an array that rank 0 does not have"):
        savegame.Checkpoint(path).load("loop")
