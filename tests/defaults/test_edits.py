"""With no option set, an edit holds or is named, and a restart with nothing edited restores everything."""

import pytest

import savegame

pytestmark = pytest.mark.pythons

WORLD = """
class World:
    def __init__(self, goal):
        self.goal, self.gravity, self.speed, self.total = goal, 10, 1.0, 0

    def step(self):
        self.speed *= 0.5
        self.total += self.goal + self.gravity

world, rate = World(GOAL), 0.1
loop = savegame.resumable(range(4), "run", every=2)
for step in loop:
    if step == 2 and not loop.resumed:
        break_off = loop.checkpointer.wait(), print(world.goal, flush=True), os._exit(0)
    world.step()
    rate *= 0.5
print(world.goal, world.gravity, world.speed, rate, loop.resumed.exact)
print(sorted(path for path, *_ in loop.resumed.overwritten), sorted(loop.resumed.changed))
"""


def test_an_edit_in_the_source_holds(start):
    script = WORLD.replace("GOAL", "3")
    start(script)
    edited = start(script.replace("World(3)", "World(4)").replace("goal, 10,", "goal, 20,"))
    assert edited.stdout == "4 20 0.0625 0.00625 True\n[] ['loop.world.goal', 'loop.world.gravity']\n"
    assert "loop.world.gravity: 10 -> 20" in edited.stderr


@pytest.mark.parametrize("given", ["argument", "variable", "file"])
def test_an_edit_outside_the_source_holds_in_a_set_up_that_is_not_seeded(start, tmp_path, given):
    goal = {"argument": "sys.argv[1]", "variable": 'os.environ["GOAL"]', "file": 'open("goal.json").read()'}[given]
    script = "random.random()\n" + WORLD.replace("GOAL", f"int({goal})")
    for number in ("31", "47"):
        (tmp_path / "goal.json").write_text(number)
        result = start(script, *[number] * (given == "argument"), GOAL=number)
    assert result.stdout.startswith("47 10 ")


def test_an_edit_that_cannot_hold_is_named(start):
    script = WORLD.replace("GOAL", "3")
    start(script)
    edited = start(script.replace(", 0.1", ", 0.8").replace("10, 1.0,", "10, 2.0,"))
    assert edited.stdout == "3 10 0.0625 0.00625 True\n['loop.rate', 'loop.world.speed'] []\n"
    assert "loop.rate: 0.8 -> 0.025" in edited.stderr


@pytest.mark.parametrize("draw", ["random.randint(0, 9999)", "int(np.random.default_rng().integers(9999))"])
@pytest.mark.parametrize("argument", ["same", "other"])
def test_what_the_set_up_draws_is_restored(start, draw, argument):
    script = WORLD.replace("GOAL", draw)
    goal = start(script, "same").stdout.strip()
    assert start(script, argument).stdout.startswith(f"{goal} 10 0.0625 0.00625 True")


@pytest.mark.parametrize(
    ("set_up", "in_loop"),
    [
        ("", 'print(goal, file=open("log.txt", "a"), flush=True)'),
        ("", 'json.dump(seen, open("metrics.json", "w"))'),
        ('json.dump(goal, open("config.json", "w"))', "pass"),
        ('os.path.exists("config.json") or json.dump(goal, open("config.json", "w"))', "pass"),
    ],
)
def test_a_file_that_the_program_writes_is_no_edit(start, tmp_path, set_up, in_loop):
    (tmp_path / "log.txt").write_text("of another run\n")
    script = f"""
        import json
        goal, seen = random.randint(0, 9999), []
        {set_up}
        loop = savegame.resumable(range(3), "run", every=1)
        for step in loop:
            seen.append(goal)
            {in_loop}
            if step and not loop.resumed:
                break_off = loop.checkpointer.wait(), os._exit(0)
        print(len(set(seen)), loop.resumed.changed)
    """
    start(script)
    assert start(script).stdout == "1 {}\n"


def test_a_constant_that_a_function_draws_is_restored(start):
    script = """
        def draw():
            return random.randint(0, 9999)
        goal, seen = draw(), []
        loop = savegame.resumable(range(2), "run", every=1)
        for step in loop:
            if step and not loop.resumed:
                break_off = loop.checkpointer.wait(), os._exit(0)
            seen.append(goal)
        print(len(set(seen)), loop.resumed.changed)
    """
    start(script)
    assert start(script).stdout == "1 {}\n"


@pytest.mark.frameworks
@pytest.mark.parametrize(("options", "rate"), [({}, 0.4 * 0.25), ({"settings": "saved"}, 0.1 * 0.81)])
def test_an_edited_rate_and_schedule_hold_unless_the_saved_ones_are_asked_for(tmp_path, options, rate):
    import torch

    def train(rate, decay, steps, **options):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)
        with savegame.Checkpointer(tmp_path, {"optimizer": optimizer, "scheduler": scheduler}, every=1) as ckpt:
            for step in range(ckpt.resume(**options), steps):
                optimizer.step(), scheduler.step(), ckpt.step(step + 1)
        return optimizer.param_groups[0]["lr"]

    train(0.1, 0.9, 2)
    assert train(0.4, 0.5, 2, **options) == pytest.approx(rate)
