import multiprocessing

import pytest


@pytest.fixture(autouse=True)
def forked_workers():
    """Importing TorchRL, as other tests do, makes every worker a new interpreter, which takes seconds to start."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
