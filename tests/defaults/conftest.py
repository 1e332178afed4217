import textwrap

import pytest

from tests.support import run_python

HEAD = "import os, random, sys\nimport numpy as np\nimport savegame\n"


@pytest.fixture
def start(tmp_path):
    """Runs a script in a new process, always as train.py."""

    def run(source, *arguments, **options):
        (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(source))
        return run_python("train.py", *arguments, cwd=tmp_path, **options)

    return run
