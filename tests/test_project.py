"""The public names, their documentation and the demo."""

import re

import griffe
import pytest

import savegame
from tests.support import ROOT, run_python


@pytest.mark.slow
def test_the_demo(tmp_path):
    output = run_python(ROOT / "examples/demo.py", tmp_path, "--steps", 4000).stdout
    assert output.count("SIGKILL") == 3
    assert "identical, bit for bit" in output and "torch.save" in output
    assert (tmp_path / "killed/report.html").exists()


# A name that has been released stays, so this only grows.
PUBLIC = {
    "__init__.py": "Batches Checkpoint CheckpointNotFoundError Checkpointer CorruptCheckpointError FormatVersionError "
    "Interrupted MirrorError Record Ring Run RunLockedError SaveFailedError SavegameError StateMismatchError "
    "UnsupportedValueError __version__ attrs check_resume export_onnx find_runs inexact listeners load per_rank "
    "read_foreign register register_simulator resumable save warm_start",
    "listeners/__init__.py": "Alert File Listener Logger Mirror OnnxExport Start TorchFile pattern_in",
    "integrations/__init__.py": "Adapter Calls Capsule GlobalRandom SignalGuard Written all_but clear_unwritten "
    "epochs_of gaps_in how_saved require rest_of shadowed write_atomically",
    "integrations/ding/__init__.py": "CkptSaver",
    "integrations/lerobot/__init__.py": "Logger",
    "integrations/lightning/__init__.py": "SavegameCallback",
    "integrations/rl_games.py": "attach",
    "integrations/skrl.py": "attach",
    "integrations/mlagents/__init__.py": "SavegameModelSaver",
    "integrations/rsl_rl/__init__.py": "attach",
    "integrations/sb3/__init__.py": "SavegameCallback",
    "integrations/torchrl/__init__.py": "PolicyCheckpointHook SavegameHook",
    "integrations/transformers/__init__.py": "ModelSaveCallback SavegameCallback",
}


def read_source(folder):
    """Without importing it, since no environment has every framework."""
    return griffe.load("savegame", search_paths=[folder], allow_inspection=False, docstring_parser="google")


@pytest.fixture(scope="module")
def package():
    return read_source(ROOT / "src")


def public_modules(package):
    """By their files' paths in the package."""
    adapters = package["integrations"].members.values()
    modules = [package, package["listeners"], package["integrations"]]
    modules += (one for one in adapters if not one.is_alias and one.is_module and not one.name.startswith("_"))
    return {module.filepath.relative_to(package.filepath.parent).as_posix(): module for module in modules}


def explained_arguments(function):
    """An argument is explained by an entry under `Args:`, or by a sentence that has it in backticks."""
    if function.docstring is None:
        return set()
    sections = (section for section in function.docstring.parse(warnings=False) if section.kind.value == "parameters")
    listed = {entry.name.lstrip("*") for section in sections for entry in section.value if entry.description}
    return listed | set(re.findall(r"`(\w+)", function.docstring.value))


def missing_documentation(found):
    """What a reader of the API reference would miss in a function or class."""
    if not (found.is_function or found.is_class):
        return []
    if found.docstring is None:
        return [f"{found.path} has no docstring"]
    missing, function, explained = [], found, explained_arguments(found)
    if found.is_class:
        # Users make no dataclass of ours. In a subclass, a method with no docstring is a hook that its base explains.
        function = None if "dataclass" in found.labels else found.members.get("__init__")
        explained |= explained_arguments(function) if function else set()
        for name, member in found.members.items():
            if not name.startswith("_") and (member.docstring or not found.bases):
                if "property" in member.labels and member.docstring is None:
                    missing.append(f"{member.path} has no docstring")
                missing += missing_documentation(member)
    arguments = [argument.name for argument in function.parameters] if function else []
    unexplained = [name for name in arguments if name not in {"self", "cls", *explained}]
    return missing + [f"{found.path} does not explain `{name}`" for name in unexplained]


def test_the_public_names_are_these(package):
    exported = {file: " ".join(map(str, module.exports)) for file, module in public_modules(package).items()}
    assert exported == PUBLIC


@pytest.mark.parametrize("file", PUBLIC)
def test_each_public_name_has_a_docstring_that_explains_its_arguments(package, file):
    module = public_modules(package)[file]
    assert [problem for name in PUBLIC[file].split() for problem in missing_documentation(module[name])] == []


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def new(): ...", "savegame.new has no docstring"),
        ('def new(path, tree):\n    "Writes a tree to `path`."', "savegame.new does not explain `tree`"),
        ('class new:\n    "A thing."\n    def __init__(self, size): ...', "savegame.new does not explain `size`"),
        ('class new:\n    "A thing."\n    def open(self): ...', "savegame.new.open has no docstring"),
        ('class new:\n    "A thing."\n    @property\n    def size(self): ...', "savegame.new.size has no docstring"),
    ],
)
def test_missing_documentation_is_found(tmp_path, source, problem):
    (tmp_path / "savegame.py").write_text(source)
    assert missing_documentation(read_source(tmp_path)["new"]) == [problem]


@pytest.mark.parametrize("module", [savegame, savegame.listeners])
def test_every_name_that_is_imported_on_first_use_is_found(module):
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
    assert not hasattr(module, "Checkpoints")


def test_the_long_tests_exist():
    _, *names = (ROOT / "tests/long.txt").read_text().splitlines()
    assert names and [name for name in names if not (ROOT / "tests" / name).exists()] == []
