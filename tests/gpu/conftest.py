"""`make test-gpu` runs these, and `make test-gpu DEVICE=cpu` rehearses them. The ordinary test run leaves them out."""

import pytest
import torch

from tests.gpu.device import CUDA, DEVICE

pytest.register_assert_rewrite("tests.gpu.support")
collect_ignore = ["with_jax"]  # `make test-gpu-jax` runs those, since few machines have both torch and JAX


def pytest_configure():
    if DEVICE not in ("cuda", "cpu"):
        raise pytest.UsageError(f"DEVICE must be cuda or cpu, not {DEVICE!r}.")
    if CUDA and not torch.cuda.is_available():
        raise pytest.UsageError(f"torch {torch.__version__} finds no CUDA device. DEVICE=cpu rehearses without one.")


def pytest_terminal_summary(terminalreporter):
    where = torch.cuda.get_device_name() if CUDA else "the CPU: a rehearsal, which says nothing about a GPU"
    terminalreporter.write_line(f"torch {torch.__version__} on {where}")


@pytest.fixture(params=[None, "8GB", "4MB", 0], ids=["default", "staged", "small_cap", "direct"])
def path_options(request):
    """Each way for a snapshot to leave the device."""
    return {} if request.param is None else {"device_staging_bytes": request.param}
