"""Turn a case into the files of a training script."""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from tests.scripts.cases import CALLABLES, EPOCH, FIRST_PHASE, INLINE, NESTED, STEPS
from tests.scripts.catalogue import IDIOMS, PARAMETERS, STATE_NAME

TOOLKIT = Path(__file__).with_name("toolkit.py").read_text()
TOOLS = ("digest", "fit", "loss_of", "mlp", "pause", "play", "seed_everything")
STANDARD = """argparse array bisect collections concurrent.futures contextvars copy dataclasses enum fractions functools
    heapq importlib io itertools math multiprocessing operator os queue random sys threading time types weakref"""
IMPORTS = {name.partition(".")[0]: f"import {name}" for name in STANDARD.split()} | {
    "gym": "import gymnasium as gym",
    "np": "import numpy as np",
    "torch": "import torch",
    "nn": "from torch import nn",
    "savegame": "import savegame",
}
BARE_WORD = re.compile(r"(?<![\w.$])[A-Za-z_]\w*")
RESERVED = {"step", "out", "trace", "job", "self", "main", "ckpt", "state", "advance", *TOOLS}
MARK = "  # trains"
LOADER = "torch.utils.data.DataLoader(range({}), batch_size=None)"
GENERATOR = f"""def all_steps():
    for first in range(0, {STEPS}, {EPOCH}):
        yield from range(first, first + {EPOCH})"""

# How a container is made around a function, and how the function is taken out again.
CONTAINERS = {
    "bare": ("{}", "{}"),
    "dict": ('{{"update": {}}}', '{}["update"]'),
    "list": ("[{}]", "{}[0]"),
    "long_list": ("[lambda step: 0 for _ in range(300)] + [{}]", "{}[-1]"),
    "set": ("{{{}}}", "next(iter({}))"),
    "object_array": ("np.array([{}], dtype=object)", "{}[0]"),
    "dict_key": ("{{{}: 1.0}}", "next(iter({}))"),
}


def lines(*blocks):
    return "\n".join(block for block in blocks if block)


def block(head, *body):
    return lines(head, textwrap.indent(lines(*body), "    "))


def with_imports(text):
    imports = [line for name, line in IMPORTS.items() if re.search(rf"(?<![\w.]){name}\.", text)]
    if tools := [name for name in TOOLS if re.search(rf"(?<![\w.]){name}\b", text)]:
        imports.append(f"from toolkit import {', '.join(tools)}")
    return f"{lines(*imports)}\n\n{text}\n"


@dataclass
class Code:
    """An idiom's lines, with numbers for its parameters."""

    definitions: str
    setup: str
    body: str
    names: dict[str, str]  # the variable for each `$` name

    def spelled(self, pattern):
        """Return the set-up and the pass, with each state name written as in the pattern, such as `self.{}`."""

        def spell(match):
            return pattern.format(self.names[match[1]])

        return STATE_NAME.sub(spell, self.setup), STATE_NAME.sub(spell, self.body)

    def declaration(self, keyword):
        return f"{keyword} {', '.join(self.names.values())}" if self.names else ""


def code_of(part, number, taken):
    """Fill in an idiom. A state name gets a number if it is in `taken`, to which it is added."""
    idiom = IDIOMS[part.idiom]
    names = {name: f"{name}_{number}" if name in taken else name for name in idiom.state_names}
    taken.update(names)
    state = ", ".join(f"${name}" for name in names if not name.startswith("_"))
    body = lines(idiom.body, block(f"if step == {STEPS - 1}:", f"out = out, [{state}]"))
    parameter = re.compile(rf"\b({'|'.join(PARAMETERS)})\b")
    sections = (idiom.definitions, idiom.setup, body)
    return Code(*(parameter.sub(lambda match: str(part.parameters[match[0]]), text) for text in sections), names)


@dataclass
class Script:
    """Collects the lines of each section of train.py, and the helper modules."""

    owner: str  # the object that has the attributes
    is_one_object: bool  # everything must be reached from the owner
    top: list[str] = field(default_factory=list)
    globals: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    locals: list[str] = field(default_factory=list)  # set-up that must be in the loop's own scope
    in_variables: list[Code] = field(default_factory=list)  # the idioms whose state is variables of that scope
    body: list[str] = field(default_factory=list)
    helpers: dict[str, str] = field(default_factory=dict)

    def variable(self, name):
        return f"{self.owner}.{name}" if self.is_one_object or self.owner == "self" else name

    def add(self, part, number, code):
        if part.holder in INLINE:
            self.add_inline(part.holder, number, code)
        elif part.holder in CALLABLES:
            self.add_callable(part, number, code)
        else:
            self.add_module(part.holder, f"helper_{number}", code)
        self.body.append(f"{self.variable('trace')}.append(digest(out))")

    def add_inline(self, holder, number, code):
        self.top.append(code.definitions)
        pattern = "{}"
        if holder == "attribute":
            pattern = f"{self.owner}.{{}}"
        elif holder == "class_attribute":
            self.top.append(block(f"class Shared{number}:", "pass"))
            self.setup.append(f"{self.owner}.shared_{number} = Shared{number}()" if self.is_one_object else "")
            pattern = f"Shared{number}.{{}}"
        elif holder == "dict_entry":
            self.setup.append(f"{self.variable(f'store_{number}')} = {{}}")
            pattern = self.variable(f"store_{number}") + "['{}']"
        elif holder == "helper_global":
            self.helpers[f"helper_{number}"] = '"""Other files keep their variables here."""'
            self.top.append(f"import helper_{number}")
            pattern = f"helper_{number}.{{}}"
        setup, body = code.spelled(pattern)
        if holder == "variable":
            self.in_variables.append(code)
        if holder == "global":
            self.globals.append(code.declaration("global"))
        {"global": self.top, "variable": self.locals}.get(holder, self.setup).append(setup)
        self.body.append(body)

    def add_callable(self, part, number, code):
        definition, function = callable_of(part.holder, number, code)
        put_in, take_out = CONTAINERS[part.container]
        name = self.variable(f"part_{number}")
        self.top += [code.definitions, definition]
        self.setup.append(f"{name} = {put_in.format(function)}")
        self.body.append(f"out = {take_out.format(name)}(step)")

    def add_module(self, holder, name, code):
        setup, body = code.spelled("{}")
        function = block("def advance(step):", code.declaration("global"), body, "return out")
        self.helpers[name] = lines(code.definitions, setup, function)
        if holder == "found_by_name":
            self.body.append(f'out = importlib.import_module("{name}").advance(step)')
            return
        (self.top if holder == "helper_module" else self.body).append(f"import {name}")
        self.body.append(f"out = {name}.advance(step)")


def callable_of(holder, number, code):
    """Return definitions, and an expression for a function of `step` that holds the idiom's state."""
    make, advance = f"make_{number}", f"advance_{number}"
    if holder == "closure":
        setup, body = code.spelled("{}")
        inner = block("def advance(step):", code.declaration("nonlocal"), body, "return out")
        return block(f"def {make}():", setup, inner, "return advance"), f"{make}()"
    if holder in ("bound_method", "callable_object"):
        setup, body = code.spelled("self.{}")
        method, suffix = ("advance", ".advance") if holder == "bound_method" else ("__call__", "")
        methods = block("def __init__(self):", setup), block(f"def {method}(self, step):", body, "return out")
        return block(f"class Part{number}:", *methods), f"Part{number}(){suffix}"
    if holder == "function_attribute":
        setup, body = code.spelled(f"{advance}.{{}}")
        return lines(block(f"def {advance}(step):", body, "return out"), setup), advance
    setup, body = code.spelled("state['{}']")
    maker = block(f"def {make}():", "state = {}", setup, "return state")
    if holder == "default_argument":
        return lines(maker, block(f"def {advance}(step, state={make}()):", body, "return out")), advance
    function = block(f"def {advance}(state, step):", body, "return out")
    return lines(maker, function), f"functools.partial({advance}, {make}())"


def loop_of(case, script, uses_savegame):
    body = ["pause(step)", *script.body]

    def loop(name, items, *body):
        if uses_savegame and case.interface == "resumable":
            items = f'savegame.resumable({items}, "run", every={case.every})'
        return block(f"for {name} in {items}:{MARK}", *body)

    if uses_savegame and case.interface == "checkpointer":
        steps = block(f"for step in range(ckpt.resume(), {STEPS}):", *body, "ckpt.step(step + 1)")
        head = f'with savegame.Checkpointer("run", {{"job": {script.owner}}}, every={case.every}) as ckpt:'
        return block(head, steps)
    if case.is_while:
        return lines("step = 0", block(f"while step < {STEPS}:{MARK}", *body, "step += 1"))
    if case.shape == "phases":
        return lines(
            loop("step", f"range({FIRST_PHASE})", *body), loop("step", f"range({FIRST_PHASE}, {STEPS})", *body)
        )
    if case.shape in NESTED:
        return epochs_of(case, script, body, loop)
    script.top.append(GENERATOR if case.shape == "over_a_generator" else "")
    items = {"over_a_generator": "all_steps()", "over_a_loader": LOADER.format(STEPS)}
    return loop("step", items.get(case.shape, f"range({STEPS})"), *body)


def epochs_of(case, script, body, loop):
    items, epochs = LOADER.format(EPOCH) if case.shape == "epochs_of_a_loader" else f"range({EPOCH})", STEPS // EPOCH
    inner = block(f"for nth_step in {items}:", f"step = {EPOCH} * nth_epoch + nth_step", *body)
    if case.shape != "epochs_in_a_function":
        return loop("nth_epoch", f"range({epochs})", inner)
    shared = [code.declaration("global" if case.place == "module" else "nonlocal") for code in script.in_variables]
    function = block("def run_epoch(nth_epoch):", *script.globals, *shared, inner)
    return lines(function, loop("nth_epoch", f"range({epochs})", "run_epoch(nth_epoch)"))


def placed(case, script, loop):
    """Return the set-up and the loop, in the module, in a function or in a class."""
    trace = script.variable("trace")
    setup, ending = lines(f"{trace} = []", *script.setup), f'print("result", *{trace})'
    loop = lines(*script.locals, loop)
    if case.place == "method":
        methods = block("def __init__(self):", setup), block("def train(self):", *script.globals, loop, ending)
        return lines(block("class Trainer:", *methods), "Trainer().train()")
    owner = block("class Job:", "pass")
    if case.place == "function":
        return lines(owner, block("def main():", *script.globals, "job = Job()", setup, loop, ending), "main()")
    return lines(owner, "job = Job()", setup, loop, ending)


def write(case, uses_savegame):
    """Return the text of each file by its name. The script is train.py."""
    script = Script("self" if case.place == "method" else "job", case.interface == "checkpointer")
    taken = RESERVED | {word for part in case.parts for word in BARE_WORD.findall(IDIOMS[part.idiom].text)}
    for number, part in enumerate(case.parts):
        script.add(part, number, code_of(part, number, taken))
    main = placed(case, script, loop_of(case, script, uses_savegame))
    files = {"train": lines(f"seed_everything({case.seed})", *script.top, main), **script.helpers}
    return {f"{name}.py": with_imports(text) for name, text in files.items()}


def loop_lines(text):
    """Return the numbers of the lines at which the training loops begin."""
    return [number for number, line in enumerate(text.splitlines(), 1) if line.endswith(MARK)]
