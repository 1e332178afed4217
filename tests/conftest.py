import atexit
import gc
import multiprocessing
import os
import signal
import threading
from itertools import compress, repeat
from pathlib import Path
from types import SimpleNamespace

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest
from hypothesis import HealthCheck, settings

from savegame.loop.files import event_files, opening
from savegame.state.census import sorts
from savegame.state.objects import lookup, territory
from savegame.state.objects.lineage import package

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

TESTS = Path(__file__).parent
OTHER_ENVIRONMENTS = ("floor", "jax", "lerobot", "old_torch", "pythons")  # CONTRIBUTING.md describes them
LONG = {TESTS / line for line in (TESTS / "long.txt").read_text().splitlines() if not line.startswith("#")}

collect_ignore = ["gpu"]  # `make test-gpu` runs those, and test_gpu_rehearsal.py some of them on the CPU

# A job that a shell starts in the background ignores Ctrl-C, and so would every process that the tests send it to.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    choices = ("main", *OTHER_ENVIRONMENTS)
    parser.addoption("--env", choices=choices, help="run the tests of this environment, and only those")
    parser.addoption("--floor", action="store_const", dest="env", const="floor", help="short for --env floor")


def home(path):
    """The environment whose folder holds a test file."""
    folder = path.relative_to(TESTS).parts[0]
    return folder if folder in OTHER_ENVIRONMENTS else "main"


def environments(item):
    """Where a test runs: at home, and in those that its markers name."""
    markers = {marker.name for marker in item.iter_markers()}
    only = {name for name in OTHER_ENVIRONMENTS if f"{name}_only" in markers}
    if only:
        return only
    if "frameworks" in markers:
        markers -= {"pythons", "old_torch"}
    return {home(item.path), *markers.intersection(OTHER_ENVIRONMENTS)}


def pytest_ignore_collect(collection_path, config):
    """The environments cannot import each other's frameworks. A path named on the command line is always imported."""
    wanted = config.getoption("env") or "main"
    if TESTS not in collection_path.parents or home(collection_path) == wanted:
        return None
    if home(collection_path) != "main":
        return True
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return not any(file.suffix == ".py" and f"mark.{wanted}" in file.read_text() for file in files) or None


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path in LONG or item.path.parent in LONG:
            item.add_marker("long")
        if item.path.parent.name == "mirror" and "server" in item.fixturenames:
            item.add_marker("s3")
        if config.getoption("env") == "floor" and item.get_closest_marker("slow_on_floor"):
            item.add_marker("slow")
        if item.path.parent.name in ("integrations", "ranks"):  # each worker would start a file's processes anew
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    items[:] = [item for item in items if (config.getoption("env") or home(item.path)) in environments(item)]


def pytest_sessionfinish():
    """Tests make last saves fail in this process, and that must not decide its exit status."""
    from savegame.loop import exit_status

    atexit.unregister(exit_status._exit_last)


@pytest.fixture(autouse=True, scope="module")
def without_earlier_objects():
    """This process has imported every framework. Each start of a run would list their classes, and each full
    collection would go through their objects."""
    gc.collect()
    gc.freeze()
    earlier = lookup.qualified_names()

    def qualified_names():
        new = gc.get_objects()
        return earlier.union(map(lookup._QUALIFIED_NAME, compress(new, map(issubclass, map(type, new), repeat(type)))))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lookup, "qualified_names", qualified_names)
        yield


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def one_program(request, monkeypatch):
    """A census takes in the whole program. pytest and the other tests would cost it seconds each time."""
    every_module, sort_by_class, own = territory.users_modules, sorts._by_class_alone, request.module.__name__

    def modules():
        return (one for one in every_module() if one["__name__"] == own or not one["__name__"].startswith("tests."))

    def sort(cls):
        return sorts.Sort(sorts.Role.OURS) if package(cls) in ("_pytest", "hypothesis") else sort_by_class(cls)

    monkeypatch.setattr(territory, "users_modules", modules)
    monkeypatch.setattr(sorts, "_by_class_alone", sort)


@pytest.fixture(autouse=True)
def own_logs(monkeypatch):
    """A run follows all that its process has open, and frameworks leave their TensorBoard writers open."""
    threads, held = set(threading.enumerate()), opening.held
    paths = {os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/dev/fd")}
    later = SimpleNamespace(enumerate=lambda: [one for one in threading.enumerate() if one not in threads])
    monkeypatch.setattr(event_files, "threading", later)
    monkeypatch.setattr(opening, "held", lambda: (one for one in held() if one[0] not in paths))


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """TorchRL sets handlers for good, and those would end the process in a later test."""
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def tiny_parts(monkeypatch):
    """Shrinks the store's size thresholds, so that arrays of a few kilobytes are cut, sharded and audited."""
    from savegame.snapshot import audit, units

    monkeypatch.setattr(units, "CUT_FROM_BYTES", 2048)
    monkeypatch.setattr(units, "MIN_PART_BYTES", 1024)
    monkeypatch.setattr(units, "SHARD_FROM_BYTES", 16 << 10)
    monkeypatch.setattr(audit, "AUDIT_BYTES", 2048)


@pytest.fixture
def forked_workers():
    """Importing TorchRL, as some tests do, makes every worker a new interpreter, which takes seconds to start."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
