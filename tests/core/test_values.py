"""Values come back with their exact types and bits."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import itertools
import pathlib
import random
import types
import uuid

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import savegame
from tests.support import assert_same, run_code

pytestmark = pytest.mark.floor
Transition = collections.namedtuple("Transition", "obs action reward following")
numbers = itertools.count()


class Phase(enum.Enum):
    WARM_UP = 1
    TRAIN = "train"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float
    phase: Phase = Phase.TRAIN


def through_disk(folder, value, **options):
    path = folder / f"saved-{next(numbers)}"
    savegame.save(path, value)
    return savegame.load(path, **options)


keys = st.one_of(st.none(), st.booleans(), st.integers(), st.text(max_size=6), st.tuples(st.integers(), st.binary()))
element_types = st.one_of(arrays.scalar_dtypes(), arrays.byte_string_dtypes(), arrays.unicode_string_dtypes())
shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
leaves = st.one_of(
    keys,
    st.floats(),
    st.integers(-(2**130), 2**130),
    st.text(st.characters(exclude_categories=()), max_size=4),
    st.complex_numbers(allow_nan=False),
    arrays.arrays(element_types, shapes),
    arrays.arrays(element_types, shapes).map(np.transpose),
    arrays.arrays(st.sampled_from(["f4", "i8", "u1", "?"]), shapes).map(torch.from_numpy),
    arrays.arrays(st.sampled_from(["f2", "f8", "i4", "?", "c8"]), ()).map(lambda array: array[()]),
    st.sampled_from(Phase),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.lists(inner, max_size=4).map(lambda rows: collections.deque(rows, 5)),
        st.dictionaries(keys, inner, max_size=4),
        st.dictionaries(keys, inner, max_size=4).map(collections.OrderedDict),
        st.builds(Transition, inner, inner, inner, inner),
        st.builds(Settings, inner),
    ),
    max_leaves=12,
)


@settings(max_examples=150)
@given(trees)
def test_any_tree_comes_back(tmp_path, tree):
    assert_same(through_disk(tmp_path, tree), tree)


@settings(max_examples=60)
@given(trees, trees)
@example({}, collections.OrderedDict())
def test_any_tree_is_restored_over_any_other(tmp_path, saved, live):
    path = tmp_path / f"saved-{next(numbers)}"
    holder = {"value": live}
    savegame.save(path, {"holder": {"value": saved}}).restore({"holder": holder})
    assert_same(holder, {"value": saved})


@settings(max_examples=40)
@given(st.lists(trees, min_size=1, max_size=4), st.integers())
@example([np.array(b"", "S2"), np.array(1, ">i4")], 0)
def test_any_long_sequence_comes_back(tmp_path, variants, seed):
    rows = random.Random(seed).choices(variants, k=260)
    assert_same(through_disk(tmp_path, rows), rows)


TORCH_TYPES = [
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", TORCH_TYPES)
def test_every_torch_dtype_in_every_layout(tmp_path, tiny_parts, name):
    dtype = getattr(torch, name)
    raw = torch.randint(2 if name == "bool" else 256, (96, 64 * dtype.itemsize), dtype=torch.uint8)
    full = raw.view(dtype)
    tree = [full, full.T, full[::3, 1::2], full[0, 0], full[:0], full[0].expand(5, 64), full[:2, :2]]
    assert_same(through_disk(tmp_path, tree), tree)


@pytest.mark.parametrize("name", [*"?bBhHiIqQefdFD", ">f4", "M8[ms]", "U3", [("obs", "f4", (2,)), ("done", "?")]])
def test_every_numpy_dtype_in_every_layout(tmp_path, tiny_parts, name):
    full = np.random.default_rng(0).integers(0, 100, (96, 64)).astype(name)
    tree = [full, full.T, full[::-3, 1::2], full[0, 0, ...], full[:0], np.broadcast_to(full[0], (5, 64))]
    assert_same(through_disk(tmp_path, tree), tree)


def test_small_standard_types(tmp_path):
    tree = [
        *(Access.READ | Access.WRITE, pathlib.Path("a/b"), range(1, 9, 2), slice(None, 3), uuid.uuid4(), ...),
        *(datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(1, 2, 3), datetime.date.today()),
        *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), {1, "a"}, frozenset([(1, 2)]), b"\0" * 5000, -0.0),
        *(torch.Size([2, 3]), torch.device("cpu"), torch.bfloat16, np.dtype("f2"), np.float32, bytearray(b"ab")),
        *(types.SimpleNamespace(a=1), argparse.Namespace(b=(2,)), collections.Counter("aab")),
        *(collections.defaultdict(list, a=[1]), np.array([None, {"a": 1}], object)),
    ]
    loaded = through_disk(tmp_path, tree)
    assert_same(loaded, tree)
    assert loaded[-2].default_factory is list


def test_lazy_views_and_inference_tensors(tmp_path):
    with torch.inference_mode():
        rollout = torch.arange(6.0)
    numbers = torch.tensor([1 + 2j, 3 - 1j])
    loaded = through_disk(tmp_path, [rollout, numbers.conj(), numbers.conj().imag])
    assert [one.tolist() for one in loaded] == [rollout.tolist(), [1 - 2j, 3 + 1j], [-2, 1]]
    with torch.inference_mode():
        live = torch.zeros(6)
    savegame.save(tmp_path / "in place", {"rollout": rollout}).restore({"rollout": live})
    assert live.tolist() == rollout.tolist()


def test_ties_parameters_and_memory_order_survive(tmp_path):
    shared, image = torch.ones(3), torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tree = [shared, shared, torch.nn.Parameter(torch.ones(2)), torch.ones(1, requires_grad=True), image]
    loaded = through_disk(tmp_path, tree)
    assert_same(loaded, tree)
    assert loaded[0] is loaded[1]
    assert loaded[2].requires_grad and loaded[3].requires_grad
    assert loaded[4].stride() == image.stride()


def test_a_state_dict_keeps_its_metadata(tmp_path):
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert through_disk(tmp_path, state)._metadata == state._metadata


def test_generators_continue(tmp_path):
    bits = [np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64, np.random.PCG64DXSM]
    tree = [random.Random(1), np.random.RandomState(2), torch.Generator().manual_seed(3)]
    tree += [np.random.Generator(cls(4)) for cls in bits]

    def draw(all_of):
        first, second, third, *rest = all_of
        drawn = [first.gauss(0, 1), second.normal(), torch.randn(1, generator=third).item()]
        return drawn + [one.integers(9999, dtype=np.uint32) for one in rest]

    draw(tree)  # leaves half-used values cached
    assert draw(through_disk(tmp_path, tree)) == draw(tree)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_transitions_are_stored_as_columns(tmp_path, array):
    rows = collections.deque(maxlen=6000)
    for i in range(5000):
        rows.append(Transition(array([i, 0.5]), np.int64(i % 3), i / 7, None if i % 9 == 0 else array([i + 1, 0.5])))
    checkpoint = savegame.save(tmp_path / "saved", {"replay": rows})
    assert_same(checkpoint.load("replay"), rows)
    assert (checkpoint.path / "manifest.json").stat().st_size < 5000


def test_an_unknown_class_loads_as_a_record_and_its_module_is_not_imported(tmp_path):
    (tmp_path / "elsewhere.py").write_text(
        "import dataclasses\n@dataclasses.dataclass\nclass Config:\n    rate: float\n"
    )
    code = "import elsewhere, savegame; savegame.save('saved', {'config': elsewhere.Config(0.5)})"
    run_code(code, cwd=tmp_path)
    code = """
        import sys, savegame
        config = savegame.load("saved", "config")
        print(type(config).__name__, config.rate, "elsewhere" in sys.modules)
    """
    assert run_code(code, cwd=tmp_path).stdout.split() == ["Record", "0.5", "False"]


@pytest.mark.parametrize("value", [object(), lambda: 0, (n for n in [])], ids=type)
def test_a_value_that_cannot_be_stored_is_refused_by_its_path(tmp_path, value):
    with pytest.raises(savegame.UnsupportedValueError, match=r"^agent\.parts\.1: "):
        savegame.save(tmp_path / "saved", {"agent": {"parts": [0, value]}})
    assert not list(tmp_path.iterdir())


def test_a_tree_may_contain_itself(tmp_path):
    loop = []
    loop.append(loop)
    loaded = savegame.save(tmp_path / "saved", loop).load()
    assert len(loaded) == 1 and loaded[0] is loaded


def test_save_replaces_only_a_checkpoint_and_only_when_asked(tmp_path):
    savegame.save(tmp_path / "saved", [1])
    with pytest.raises(savegame.SaveFailedError, match="overwrite=True"):
        savegame.save(tmp_path / "saved", [2])
    savegame.save(tmp_path / "saved", [3], overwrite=True)
    assert savegame.load(tmp_path / "saved") == [3]
    with pytest.raises(savegame.SaveFailedError):
        savegame.save(tmp_path, [4], overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
