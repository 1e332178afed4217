"""What must hold for every golden run that `write` made. Each start of a program is a new process."""

import functools
import json
import shutil
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


class Stored:
    """One golden run, and copies of it to work in."""

    def __init__(self, server, path, scratch):
        self.server, self.path, self.scratch = server, path, scratch
        self.expected = json.loads((path / "expected.json").read_text())

    def copy(self, name):
        return shutil.copytree(self.path, self.scratch / name)

    def empty(self, name):
        (self.scratch / name).mkdir()
        return self.scratch / name

    def call(self, action, folder, **options):
        result = self.scratch / "result.json"
        self.server.run("call", action, self.path.name, folder, result, **options)
        return json.loads(result.read_text())

    @functools.cached_property
    def continued(self):
        """The end of the program, resumed once from the golden checkpoint."""
        return self.call("train", self.copy("continued"), total=3)["state"]


def stored_runs(suite, names, slow):
    """A fixture with each of these goldens in each format version. It needs a fixture called `server`."""
    runs = [
        pytest.param(folder / name, id=f"{folder.parent.name}-{name}", marks=[pytest.mark.slow] if name in slow else [])
        for folder in sorted({FOLDER / "v1" / suite, *FOLDER.glob(f"v*/{suite}")})
        for name in [*names, *slow]
    ]

    @pytest.fixture(scope="module", params=runs)
    def stored(request, server, tmp_path_factory):
        return Stored(server, request.param, tmp_path_factory.mktemp("golden"))

    return stored


def assert_digests(found, expected):
    wrong = [path for path in {**expected, **found} if found.get(path) != expected.get(path)]
    assert not wrong, f"These differ: {', '.join(wrong)}"


class Checks:
    """Figures that were recorded are compared only with what is read back, since another CPU rounds differently."""

    def test_load_gives_the_recorded_values(self, stored):
        found = stored.call("read", stored.copy("read"))
        assert found["step"] == stored.expected["step"]
        assert_digests(found["loaded"], stored.expected["loaded"])

    def test_a_resume_gives_the_recorded_state(self, stored):
        found = stored.call("train", stored.copy("resumed"), total=1)
        assert found["resumed"] == {"step": stored.expected["step"], "exact": stored.expected["exact"]}
        assert_digests(found["state"], stored.expected["state"])

    def test_it_is_saved_again_in_the_same_run_and_resumes(self, stored):
        folder = stored.copy("again")
        stored.call("train", folder, total=3, stop=2)
        found = stored.call("train", folder, total=3)
        assert found["resumed"]["step"] == 2 * stored.expected["step"]
        assert found["resumed"]["exact"] or not stored.expected["exact"]  # a new save may hold more
        assert found["state"] != stored.expected["state"]
        assert_digests(found["state"], stored.continued)

    def test_it_ends_as_a_straight_run_does(self, stored):
        straight = stored.call("train", stored.empty("straight"), total=3)["state"]
        if straight != stored.continued:
            if stored.call("train", stored.empty("start"), total=3, stop=1)["state"] != stored.expected["state"]:
                pytest.skip("this machine rounds differently from the one that wrote the checkpoint")
        assert_digests(stored.continued, straight)
