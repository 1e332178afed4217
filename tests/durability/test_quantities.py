from datetime import timedelta

import numpy as np
import pytest

import savegame
from savegame.policy import quantities

SIZES = {
    "50 GB": 50 * 10**9,
    "50gb": 50 * 10**9,
    "50G": 50 * 10**9,
    "1.5GiB": 3 << 29,
    "8Gi": 8 << 30,
    " .5 TB ": 5 * 10**11,
    "512 kB": 512_000,
    "100 bytes": 100,
    "4096": 4096,
    "1e9": 10**9,  # YAML reads this as text
    2e9: 2 * 10**9,
    np.int64(7): 7,
}
DURATIONS = {
    "10m": 600,
    "10 min": 600,
    "2h30m": 9000,
    "1 hour 5 minutes": 3900,
    "1.5H": 5400,
    "30s": 30,
    "250ms": 0.25,
    "1d": 86400,
    timedelta(minutes=2): 120,
}
BAD_SIZES = [
    "",
    "GB",
    "lots",
    "-1GB",
    "1,5 GB",
    "1.5",
    "5 GBB",
    "5 iB",
    "50%",
    "nan",
    "1e999",
    "9" * 400,
    -1,
    0.5,
    True,
]
BAD_DURATIONS = ["", "soon", "10", "0s", "-5m", "2h30", "10 mph", "1:30", "10M", "9" * 400 + "s", timedelta(0), 0, 2.5]


@pytest.mark.parametrize(("text", "nbytes"), SIZES.items())
def test_sizes(text, nbytes):
    assert quantities.size(text, "size") == nbytes


@pytest.mark.parametrize(("text", "seconds"), DURATIONS.items())
def test_durations(text, seconds):
    assert quantities.seconds(text, "every") == seconds


@pytest.mark.parametrize(
    ("option", "values"), [("max_bytes", BAD_SIZES), ("staging_bytes", BAD_SIZES), ("every", BAD_DURATIONS)]
)
def test_nonsense_is_refused_at_construction_by_name(tmp_path, option, values):
    for value in [*values, float("nan"), float("inf"), {}]:
        with pytest.raises((ValueError, TypeError), match=option):
            savegame.Checkpointer(tmp_path / "run", {"a": {}}, **{option: value})
    assert not (tmp_path / "run").exists()


def test_figures_are_shown_without_an_exponent():
    assert [quantities.format_size(n) for n in (0, 999, 999_600, 1.5e9, 2e15)] == [
        "0 B",
        "999 B",
        "1 MB",
        "1.5 GB",
        "2 PB",
    ]
    assert [quantities.format_duration(n) for n in (0.0123, 0.9998, 90)] == ["12.3 ms", "1 s", "1.5 min"]
