"""The layout of docs/architecture.md: imports point down, with no circles, and underscore names stay at home."""

import ast
import graphlib

import pytest

from tests.support import ROOT

# From the top down. Those in one row may use each other, as long as that makes no circle.
LAYERS = [
    ["__main__"],
    ["cli", "launch", "integrations"],
    ["check", "report"],
    ["discovery"],
    ["batches", "listeners", "transfer"],
    ["checkpointer", "single", "sweeps", "loop"],
    ["run", "remote_run"],
    ["state"],
    ["saved"],
    ["snapshot"],
    ["store"],
    ["arrays"],
    ["policy", "format", "children"],
    ["errors", "_version"],
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row}
ENGINE = [
    "restoring",
    "start",
    "census",
    "capturing",
    "kinds",
    "frames",
    "objects",
]  # the folders of `state`, from the top down
PUBLIC_MODULES = ["savegame", "savegame.listeners", "savegame.integrations"]
# LeRobot's Logger is a second front of savegame's own, and shares its insides.
BUILT_ON_THE_LOGGER = {"savegame.integrations.lerobot", "savegame.integrations.lerobot._logger"}
# Underscore names of other people's objects that savegame happens to use for something of its own as well.
FOREIGN = {
    "_reader",
    "_processes",
    "_closed",
    "_value",
    "_base",
    "_values",
    "_fields",
    "_replace",
}  # of a torch tensor, and of a named tuple
FOREIGN |= {"_flattened", "_iterator", "_results"}  # of Lightning's loaders and loops
FOREIGN |= {"_num_yielded"}  # of a DataLoader's iterator
FOREIGN |= {"_mask"}  # of a masked array
FOREIGN |= {"_reader", "_processes", "_closed", "_value"}  # of multiprocessing and its pools


class Module:
    def __init__(self, path, text):
        """`path` is relative to src."""
        parts = path.removesuffix(".py").split("/")
        self.path, self.tree = path, ast.parse(text)
        self.name = ".".join(parts).removesuffix(".__init__")
        self.folder = ".".join(parts[:-1])
        # Whose underscore names it has. A file at the top is a package by itself.
        self.package = self.name if len(parts) == 2 else self.folder
        self.layer = None if self.name == "savegame" else parts[1]


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name != "_"


def imported_names(module):
    """Dotted names, from all its imports: also those inside functions and those for type checkers."""
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [module.folder.rsplit(".", node.level - 1)[0]] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def imports(modules):
    """For each module, the modules of savegame that it imports."""
    found = {}
    for module in modules.values():
        names = (name if name in modules else name.rpartition(".")[0] for name in imported_names(module))
        found[module.name] = {name for name in names if name in modules} - {module.name}
    return found


def upward_imports(modules):
    def depth(name):
        return -1 if name == "savegame" else DEPTH[modules[name].layer]

    pairs = ((name, used) for name, all_used in imports(modules).items() for used in sorted(all_used))
    upward = ((name, used) for name, used in pairs if depth(used) < depth(name))
    return [f"{name} imports {used}" for name, used in upward if not (adapter_of(name) and used == "savegame")]


def adapter_of(name):
    """The package of the adapter that this module belongs to, if any. The base's files begin with an underscore."""
    parts = name.split(".")
    return ".".join(parts[:3]) if parts[1:2] == ["integrations"] and parts[2:] and parts[2][0] != "_" else None


def private_imports(modules):
    """What adapters import of savegame, other than their own files and the names in a public `__all__`."""
    lines = (line for name in PUBLIC_MODULES if name in modules for line in modules[name].tree.body)
    lists = (line.value for line in lines if isinstance(line, ast.Assign) and ast.unparse(line.targets) == "__all__")
    public = {name for names in lists for name in ast.literal_eval(names)}
    return [
        f"{module.path} imports {name}"
        for module in modules.values()
        if adapter_of(module.name) and module.name not in BUILT_ON_THE_LOGGER
        for name in imported_names(module)
        if is_within(name, "savegame") and not is_within(name, adapter_of(module.name))
        if name != "savegame" and (name.rpartition(".")[2] not in public or "._" in name)
    ]


def circle(modules):
    """One among modules, or else among the packages at the top."""
    graph, packages = imports(modules), {}
    for name, used in graph.items():
        layer = modules[name].layer
        packages.setdefault(layer, set()).update({modules[one].layer for one in used} - {layer})
    try:
        graphlib.TopologicalSorter(graph).prepare()
        graphlib.TopologicalSorter(packages).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def defined_names(module):
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr
        elif isinstance(node, ast.Module | ast.ClassDef):
            for line in node.body:
                if isinstance(line, ast.FunctionDef | ast.ClassDef):
                    yield line.name
                elif isinstance(line, ast.Assign | ast.AnnAssign):
                    names = (one for one in ast.walk(line) if isinstance(one, ast.Name))
                    yield from (one.id for one in names if isinstance(one.ctx, ast.Store))


def read_names(module):
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield node.lineno, node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield from ((node.lineno, one.value) for one in node.args[1:2] if isinstance(one, ast.Constant))


def owner_of(dotted, modules):
    """The package within which this may be imported."""
    parent, _, last = dotted.rpartition(".")
    if not is_within(parent, "savegame"):
        return "savegame"
    if not is_private(last):
        return owner_of(parent, modules)
    return parent if dotted in modules else modules[parent].package


def trespasses(modules):
    """The syntax does not tell an object's type, so this goes by who defines a name.

    A name is another package's if only packages that this one can import define it. Any other may be a framework's.
    """
    owners, found = {}, []
    for module in modules.values():
        for name in set(filter(is_private, defined_names(module))) - FOREIGN:
            owners.setdefault(name, []).append(module)
    for module in modules.values():
        for name in imported_names(module):
            if not is_within(module.name, owner_of(name, modules)):
                found.append(f"{module.path} imports {name}")
        for line, name in read_names(module):
            homes = owners.get(name, [])
            if any(home.layer and is_within(module.name, home.package) for home in homes):
                continue
            if below := [home for home in homes if DEPTH.get(home.layer, -1) >= DEPTH.get(module.layer, -1)]:
                found.append(f"{module.path}:{line} reads {name}, of {below[0].name}")
    return found


def modules_of(files):
    modules = (Module(path, text) for path, text in files.items())
    return {module.name: module for module in modules}


@pytest.fixture(scope="module")
def source():
    paths = sorted((ROOT / "src/savegame").rglob("*.py"))
    return modules_of({path.relative_to(ROOT / "src").as_posix(): path.read_text() for path in paths})


def test_every_package_has_a_layer(source):
    assert {module.layer for module in source.values()} - DEPTH.keys() == {None}


def test_imports_point_down(source):
    assert upward_imports(source) == []


def test_the_engines_imports_point_down(source):
    """So no handler calls back up into a capture or a restore."""
    depths = {name: at for name in source for at, one in enumerate(ENGINE) if is_within(name, f"savegame.state.{one}")}
    pairs = ((name, used) for name, all_used in imports(source).items() for used in all_used & depths.keys())
    assert set(depths.values()) == set(range(len(ENGINE)))
    assert [(name, used) for name, used in pairs if depths[used] < depths.get(name, 0)] == []


def test_imports_make_no_circle(source):
    assert circle(source) == []


def test_no_package_reads_the_underscore_names_of_another(source):
    """For a Checkpoint or a Run there is `savegame.run.stored`, and for a listener `savegame.loop.events.Hooks`."""
    assert trespasses(source) == []


def test_adapters_use_only_what_anybody_else_could(source):
    assert private_imports(source) == []


@pytest.mark.parametrize(
    ("rule", "path", "text"),
    [
        (upward_imports, "store/new.py", "def late():\n    from savegame.run import Run"),
        (upward_imports, "store/new.py", "from .. import run"),
        (upward_imports, "cli/new.py", "from savegame import Run"),
        (private_imports, "integrations/new.py", "from savegame.run import stored"),
        (private_imports, "integrations/new/_hook.py", "from savegame import remote_run"),
        (private_imports, "integrations/new.py", "from savegame.integrations.other import attach"),
        (circle, "remote_run.py", "if TYPE_CHECKING:\n    import savegame.run"),
        (trespasses, "cli/new.py", "def show(run):\n    return run._stored"),
        (trespasses, "loop/new.py", "getattr(run, '_stored')"),
        (trespasses, "cli/new.py", "from savegame.run import _leases"),
    ],
)
def test_each_rule_finds_what_it_forbids(rule, path, text):
    run = "from savegame import remote_run\n_leases = {}\nclass Run:\n    def __init__(self):\n        self._stored = 1"
    files = {"savegame/__init__.py": "", "savegame/run.py": run, "savegame/remote_run.py": ""}
    assert not rule(modules_of(files))
    assert rule(modules_of({**files, f"savegame/{path}": text}))
