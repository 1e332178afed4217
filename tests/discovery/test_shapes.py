"""No shape, length or class of a variable is special: each program resumes as it runs straight through."""

import sys

import pytest

import savegame
from tests.discovery.support import CrashError, assert_resumes_exactly
from tests.support import run_python

pytestmark = pytest.mark.pythons

COUNTER = """
        def counter():
            n = 0
            def count():
                nonlocal n
                n += random.random()
                return n
            return count
"""
MANY = [f"v{number}" for number in range(400)]

SHAPES = {
    "a list that holds itself": """
        node, cfg = [0], {"path": [1]}
        node.append(node), cfg["path"].append(cfg["path"])
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            node[1][1][0] += random.random()
            cfg["path"][1][0] += i
        result = node[0], node[1] is node, cfg["path"][0], cfg["path"][1] is cfg["path"]
    """,
    "deep lists and tuples": """
        stack, frozen, args = [], (), argparse.Namespace(nested=[])
        for depth in range(1500):
            stack, frozen, args.nested = [stack], (depth, frozen), [args.nested]
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            stack = [stack, frozen[0] + len(args.nested) + random.random()]
        result = []
        while stack:
            stack, *rest = stack
            result.append(rest)
    """,
    "a closure at the end of a chain": f"""{COUNTER}
        class Link:
            def __init__(self, next):
                self.next = next
        chain, result = functools.reduce(lambda rest, _: Link(rest), range(1500), counter()), []
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            link = chain
            while not callable(link):
                link = link.next
            result.append(link())
    """,
    "tuples that are shared many times over": """
        pair = functools.reduce(lambda below, _: (below, below), range(60), ())
        args, family = argparse.Namespace(pair=pair, pairs=[pair]), pair
        for i, item in (loop := savegame.resumable(enumerate([pair] * 10), D, every=2)):
            tick()
            family = (family, family, len(args.pairs) + len(item) + random.random())
        result = family[2], family[0][1][2], family[0] is family[1]
    """,
    "a config whose parts are shared many times over": """
        cfg, result = functools.reduce(lambda below, _: dict.fromkeys(range(30), below), range(7), {"rate": 1}), []
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            cfg[0][1][2][3][4][5][6]["rate"] += random.random()
            result.append(cfg[6][5][4][3][2][1][0]["rate"])
    """,
    "a part of a config that training replaces": """
        cfg, result = {"noise": {"scale": 1.0}}, []
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            cfg["noise"]["scale"] += i == 2
            cfg["noise"] = {"scale": cfg["noise"]["scale"] / 2}
            result.append(cfg["noise"]["scale"])
    """,
    "an integer that Python will not print": """
        huge, args, result = 7**9000, argparse.Namespace(sizes=[7**9000]), 0
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            args.sizes[0] += i
            result += (huge + args.sizes[0]) % 1000
    """,
    "a closure late in a long list": f"""{COUNTER}
        @dataclasses.dataclass(slots=True)
        class Row:
            unset: int = dataclasses.field(init=False)
            hook: object = None
        rows, result = collections.deque(Row() for _ in range(1000)), []
        rows[-1].hook, rows[-2].hook = counter(), functools.partial(random.Random.random, random.Random(0))
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            result.append(rows[-1].hook() + rows[-2].hook())
    """,
    "many closures": f"""{COUNTER}
        counters = [counter() for _ in range(1000)]
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            result = [count() for count in counters]
    """,
    "partials that have one path": """
        def adder():
            return functools.wraps(functools.partial(lambda rows: rows.append(1) or len(rows), []))(lambda: 0)
        first, second, result = adder(), adder(), []
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            result.append((first.__wrapped__(), second.__wrapped__()))
    """,
    "many variables": f"""
        def note():
            note.calls = getattr(note, "calls", 0) + 1
        def main():
            {" = ".join(MANY)} = 0
            for i in (loop := savegame.resumable(range(10), D, every=2)):
                tick(), note()
                {"; ".join(f"{name} += random.random()" for name in MANY)}
                total = {" + ".join(MANY)}
            return loop, (total, note.calls)
        loop, result = main()
    """,
}


@pytest.mark.parametrize("name", SHAPES)
def test_it_resumes_exactly(name, start, caplog):
    assert_resumes_exactly(start, SHAPES[name], caplog)


@pytest.mark.frameworks
def test_submodules_that_are_attributes_as_well(start, caplog):
    program = """
        import torch
        torch.manual_seed(0)
        body = torch.nn.Sequential(torch.nn.Linear(2, 2))
        net = torch.nn.ModuleDict({"body": body, "tied": torch.nn.Sequential(body)})
        for i in (loop := savegame.resumable(range(10), D, every=2)):
            tick()
            body[0].weight.data += torch.rand(2, 2)
            for module in net.modules():
                module.__dict__.update(module.named_children())
        result = net.state_dict(), vars(net)["body"] is body
    """
    assert_resumes_exactly(start, program, caplog)


FAILS = """
def fail(*arguments):
    raise RuntimeError("the class's own code has run")
def made_by(**members):
    return type("Meta", (type,), members)("Odd", (), {"__module__": __name__})
def having(*bases, **members):
    return type("Odd", bases, {"__module__": __name__, **members})
"""
ODD = {
    "a metaclass that cannot be compared": "made_by(__eq__=fail, __hash__=type.__hash__)()",
    "a metaclass that cannot be hashed": "made_by(__hash__=fail)()",
    "a metaclass without unknown attributes": "made_by(__getattr__=fail)()",
    "a metaclass without any attributes": "made_by(__getattribute__=fail)()",
    "such a class itself": "made_by(__getattribute__=fail, __eq__=fail, __hash__=fail)",
    "no __class__": "having(__class__=property(fail))()",
    "no __dict__": "having(__dict__=property(fail))()",
    "no attributes": "having(__getattribute__=fail)()",
    "no module": "eval('type(\"Odd\", (), {})', {})()",
    "a member that has no name": "type('Odd', (), {'__module__': __name__, 1: 2})()",
    "a list that cannot be read": "having(list, __iter__=fail, __len__=fail, __getitem__=fail)()",
    "a dict that cannot be read": "having(dict, __iter__=fail, __len__=fail, items=fail, values=fail)()",
    "a partial without attributes": "having(functools.partial, __getattribute__=fail)(len)",
    "a property without attributes": "having(property, __getattribute__=fail, __get__=fail, __set__=None)(None)",
    "a module without attributes": "having(type(time), __getattribute__=fail)('odd')",
    "a dead proxy": "__import__('weakref').proxy(having()())",
    "a dead proxy of a function": "__import__('weakref').proxy(lambda: 0)",
}


@pytest.mark.filterwarnings("ignore:non-string key")
@pytest.mark.parametrize("name", ODD)
def test_an_odd_object_does_no_harm_wherever_it_is(name, start, caplog):
    program = f"""{FAILS}
odd = {ODD[name]}
class Agent:
    shared = [odd]
    def __init__(self):
        self.odd, self.total = odd, 0
    def state_dict(self):
        return {{}}
    def load_state_dict(self, state):
        pass
    def update(self, default=odd):
        self.total += random.random()
agent, cfg, pair = Agent(), {{"odd": odd}}, (1, odd)
bound, wrapped = functools.partial(id, odd), functools.lru_cache(lambda: 0)
for i, _ in (loop := savegame.resumable(enumerate([odd] * 10), D, every=2)):
    tick()
    agent.update(), bound(), wrapped(), len([odd, cfg, pair])
result = agent.total
"""
    assert_resumes_exactly(start, program, caplog)


def test_an_incomplete_state_dict_of_a_class_that_cannot_be_hashed_is_passed_over(start):
    program = f"""{FAILS}
agent = made_by(__hash__=fail)()
type(agent).state_dict, type(agent).load_state_dict, agent.rows = lambda self: {{}}, lambda self, state: None, []
for i in (loop := savegame.resumable(range(2), D)):
    agent.rows.append(i)
"""
    start(program)
    found = start(program)
    assert found["loop"].resumed.exact and found["agent"].rows == [0, 1]


def test_an_edit_to_a_value_that_is_too_large_to_show_is_reported(start):
    program = """
        pair = functools.reduce(lambda below, _: (below, below), range(60), LEAF)
        for i in (loop := savegame.resumable(range(2), D)):
            len(pair)
    """
    start(program, LEAF=1)
    assert "pair" not in start(program, LEAF=1)["loop"].resumed.changed
    assert "pair" in start(program, LEAF=2)["loop"].resumed.changed


def test_a_secret_is_not_stored_in_whichever_closure_it_is(start):
    program = """
        def client(api_key):
            return lambda: len(api_key)
        clients = [client(f"hunter{number}") for number in range(4)]
        for i in (loop := savegame.resumable(range(2), D)):
            clients[i]()
    """
    checkpoint = savegame.Run(start(program)["D"]).latest
    assert "hunter" not in str(checkpoint.load("resumable"))


def test_labels_do_not_grow_with_the_number_of_closures(start):
    labels = savegame.Run(start(SHAPES["many closures"])["D"]).latest.load("loop")
    assert {"count.n", "count.n'", "count.n'2", "count.n'999"} <= labels.keys()


def test_closures_resume_from_labels_that_count_in_apostrophes(start, monkeypatch):
    program = SHAPES["many closures"].replace("1000", "5")
    with monkeypatch.context() as patch, pytest.raises(CrashError):
        patch.setattr("savegame.discovery.labels._numbered", lambda label, number: label + "'" * number)
        start(program, crash=6)
    resumed = start(program)
    assert resumed["loop"].resumed.exact and resumed["result"] == start(program, "straight")["result"]


@pytest.mark.parametrize("row", ["(np.zeros(2), n, {})", "Row(np.zeros(2), n)", "(n, 0.5)"])
def test_no_python_runs_for_each_transition(start, row):
    program = f"""
        Row = dataclasses.make_dataclass("Row", ["obs", "action"])
        Row.__module__ = __name__
        rows, args = [{row} for n in range(ROWS)], argparse.Namespace(passes=PASSES)
        for i in savegame.resumable(range(args.passes), D, every=1):
            rows.append(rows[0])
    """

    def lines_run(rows):
        lines = []

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(lambda frame, *_: trace if "savegame.discovery" in frame.f_globals.get("__name__", "") else None)
        try:
            for passes in (1, 2):
                start(program, str(rows), ROWS=rows, PASSES=passes)
        finally:
            sys.settrace(before)
        return len(lines)

    assert 0 < lines_run(5000) < lines_run(500) + 1000


def test_savegame_run_takes_a_loop_of_many_variables(tmp_path):
    script = f"{' = '.join(MANY)} = 1\nwhile v0 < 9:\n    v0 = ({' + '.join(MANY)}) - {len(MANY) - 2}\nprint(v0)"
    (tmp_path / "train.py").write_text(script)
    for _ in ("new", "finished"):
        assert (
            run_python("-m", "savegame", "run", "run", "--", sys.executable, "train.py", cwd=tmp_path).stdout == "9\n"
        )
