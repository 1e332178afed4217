import gc
import multiprocessing
import os
import signal

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

collect_ignore = ["gpu"]  # `make test-gpu` runs those, and test_gpu_rehearsal.py some of them on the CPU

# A job that a shell starts in the background ignores Ctrl-C, and so would every process that the tests send it to.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # every framework is imported by now, and would make each full collection slow


def pytest_addoption(parser):
    parser.addoption("--floor", action="store_true", help="run the tests of the second environment, and only those")


def pytest_ignore_collect(collection_path, config):
    """The two environments cannot import each other's frameworks. A path named on the command line is always run."""
    in_floor = "floor" in collection_path.relative_to(config.rootpath).parts
    if not config.getoption("--floor"):
        return in_floor or None
    if collection_path.name.startswith("test_") and collection_path.suffix == ".py" and not in_floor:
        return "mark.floor" not in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--floor"):
        items[:] = [item for item in items if "floor" in item.keywords or "floor_only" in item.keywords]
    else:
        items[:] = [item for item in items if "floor_only" not in item.keywords]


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
