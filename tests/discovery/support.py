import pytest

from tests.support import assert_same


class CrashError(Exception):
    pass


def assert_resumes_exactly(start, program, caplog):
    """The program makes ten passes of `loop` and saves every second. Nothing may be warned of."""
    straight = start(program, "straight")
    assert not caplog.text, caplog.text
    with pytest.raises(CrashError):
        start(program, crash=6)
    caplog.clear()
    resumed = start(program)
    assert not caplog.text, caplog.text
    assert resumed["passes"] == 6
    assert_same(resumed["result"], straight["result"])
    assert resumed["loop"].resumed.exact, resumed["loop"].resumed
