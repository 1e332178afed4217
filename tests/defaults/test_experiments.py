"""A start with an edited seed, or of another program, neither continues a run nor touches it."""

import re

import pytest

pytestmark = pytest.mark.pythons

WALK = """
{seeding}
position = 0.0
for step in savegame.resumable(range(int(os.environ["STEPS"])), "run", every=1{options}):
    position += random.random()
print(step + 1)
"""
SEEDINGS = {
    "in the source": ("random.seed(11)", "random.seed(12)"),
    "derived": ("seed = 11\nrandom.seed(seed * 1000 + 7)", "seed = 12\nrandom.seed(seed * 1000 + 7)"),
    "of a generator": ("random = np.random.default_rng(11)", "random = np.random.default_rng(12)"),
}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and "lock" not in file.name}


def way_on(refusal):
    return ", " + re.search(r"resume\((allow_new=.*)\)", refusal)[1]


@pytest.mark.parametrize("where", SEEDINGS)
def test_an_edited_seed_is_refused_until_it_is_allowed(start, tmp_path, where):
    first, edited = SEEDINGS[where]
    start(WALK.format(seeding=first, options=""), STEPS="3")
    before = contents(tmp_path / "run")
    refusal = start(WALK.format(seeding=edited, options=""), STEPS="9", returncode=1).stderr
    assert "began with the seed 11" in refusal and "this start has 12" in refusal and "another directory" in refusal
    assert contents(tmp_path / "run") == before
    assert "from step 3" in start(WALK.format(seeding=edited, options=way_on(refusal)), STEPS="9").stderr


def test_a_seed_on_the_command_line_is_refused(start):
    script = WALK.format(seeding="random.seed(int(sys.argv[2]))", options="")
    start(script, "--seed", 11, STEPS="3")
    assert "this start has 12" in start(script, "--seed", 12, STEPS="3", returncode=1).stderr


def test_a_sweep_within_one_process_is_refused(start):
    script = """
        def train(seed):
            rng = np.random.default_rng(seed)
            with savegame.Checkpointer("run", {"rng": rng}) as ckpt:
                ckpt.save(ckpt.resume() + 1)
        for number in (11, 11, 12):
            train(number)
            print(number)
    """
    assert start(script, returncode=1).stdout.split() == ["11", "11"]


@pytest.mark.parametrize("draw", ["random.randint(100, 10**6)", "os.getpid() + 100"])
def test_a_seed_that_the_script_draws_is_no_edit(start, draw):
    script = WALK.format(seeding=f"seed = {draw}\nrandom.seed(seed)", options="")
    start(script, STEPS="3")
    assert "from step 3" in start(script + "# edited", STEPS="5").stderr


PROGRAMS = """
def first():
    weights = np.zeros(3)
    for step in savegame.resumable(range(4), "run", every=1):
        weights += 1
def moved():
    weights = np.zeros(3)
    for step in savegame.resumable(range(9), "run", every=1):
        weights += 1
def other():
    {name} = np.zeros(3)
    for step in savegame.resumable(range(9), "run", every=1{options}):
        {name} -= 2
globals()[sys.argv[1]]()
"""


@pytest.mark.parametrize("name", ["table", "weights"])
def test_another_program_is_refused_until_it_is_allowed(start, tmp_path, name):
    script = PROGRAMS.format(name=name, options="")
    start(script, "first")
    before = contents(tmp_path / "run")
    refusal = start(script, "other", returncode=1).stderr
    assert "belongs to another program" in refusal and contents(tmp_path / "run") == before
    assert "from step 4" in start(PROGRAMS.format(name=name, options=way_on(refusal)), "other").stderr


def test_a_loop_that_is_moved_or_rewritten_goes_on(start):
    script = PROGRAMS.format(name="table", options="")
    start(script, "first")
    assert "from step 4" in start(script, "moved").stderr
    assert "finished at step 9" in start(script.replace("weights += 1", "weights *= 2"), "moved").stderr
