"""Random programs that edit, rebind, share and take views, and a description of a graph that shows all of that."""

import collections
import dataclasses
import random

import numpy as np
import torch

from savegame.arrays import bulk, is_array, leaf_of


@dataclasses.dataclass(eq=False)
class Slot:
    a: object = 0
    b: object = None


class Thing:
    def __init__(self, a):
        self.a = a


Pair = collections.namedtuple("Pair", "a b")
MUTABLE = (dict, list, collections.deque, Slot, Thing, np.ndarray, torch.Tensor, np.random.Generator, set, bytearray)


def children(value):
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | collections.deque):
        return list(enumerate(value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return list(enumerate(value))
    return list(vars(value).items()) if isinstance(value, Slot | Thing) else []


def reachable(roots):
    found, stack = {}, list(roots)[::-1]
    while stack:
        value = stack.pop()
        if isinstance(value, (*MUTABLE, tuple)) and id(value) not in found:
            found[id(value)] = value
            stack += [inner for _, inner in children(value)][::-1]
    return [value for value in found.values() if not isinstance(value, tuple)]


def describe(roots):
    """Equal for graphs with the same values, the same sharing, and arrays that lie alike in shared memory."""
    objects = reachable(roots)
    numbers, arrays = {}, {}

    def name(value):
        if is_array(value):  # two views of just the same elements are as good as one
            return numbers.setdefault(leaf_of(value).identity(), len(numbers))
        if isinstance(value, MUTABLE):
            return numbers.setdefault(id(value), len(numbers))
        return (type(value).__name__, *map(name, value)) if isinstance(value, tuple) else repr(value)

    found = {"roots": [name(root) for root in roots]}
    for value in objects:
        if is_array(value):
            arrays[name(value)] = leaf = leaf_of(value)
            content = leaf.dtype, leaf.shape, leaf.tobytes().tobytes()
        elif isinstance(value, np.random.Generator):
            content = repr(value.bit_generator.state)
        elif isinstance(value, set | bytearray):
            content = sorted(value)
        else:
            content = [(key, name(inner)) for key, inner in children(value)]
        found[name(value)] = type(value).__name__, content
    owners = collections.defaultdict(list)
    for number, leaf in arrays.items():
        start, strides = leaf.layout()
        offsets = np.zeros(leaf.shape, int) + sum(
            axis * stride for axis, stride in zip(np.indices(leaf.shape), strides, strict=True)
        )
        for element, offset in enumerate(offsets.ravel()[:16].tolist()):
            owners[start + offset].append((number, element))
    found["memory"] = sorted(sorted(sharers) for sharers in owners.values() if len(sharers) > 1)
    return found


def identity(value):
    return leaf_of(value).identity() if is_array(value) else id(value)


class Program:
    """`constants` are never edited. `aliases` are edited through while they are in `state`, as a script's variables."""

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        self.constants = [np.full(4, 7.0), [1, 2], {"k": np.ones(2)}, torch.ones(4)]
        self.state = {"first": {}, "second": Thing(0), "third": [], "fourth": Slot()}
        self.aliases = []
        for _ in range(12):
            self.put(self.new(2) if self.rng.random() < 0.8 else self.rng.choice(self.editable()))
        self.state["first"].update(zip("wxyz", self.constants, strict=True))
        self.state["first"]["viewer"] = self.constants[0][1:]
        for _ in range(3):
            self.act()
        self.aliases = self.rng.sample(everything := self.editable(), min(6, len(everything)))

    def editable(self):
        fixed = reachable(self.constants)
        memory = [leaf_of(one).extent() for one in fixed if is_array(one)]

        def is_constant(value):
            if not is_array(value):
                return any(value is one for one in fixed)
            return any(low <= leaf_of(value).layout()[0] < high for low, high in memory)

        found = {}
        for value in reachable(self.state.values()):
            found.setdefault(identity(value), value)
        return [value for value in found.values() if not is_constant(value)]

    def pick(self):
        """Mostly not a row of a long sequence, of which there are many."""
        everything = self.editable()
        kinds = sorted({type(value).__name__ for value in everything})
        kind = self.rng.choice(kinds)
        alike = [value for value in everything if type(value).__name__ == kind]
        return self.rng.choice(alike if self.rng.random() < 0.5 else alike[:3] + alike[-3:])

    def new(self, depth):
        rng = self.rng
        number = float(rng.randrange(100))
        simple = [
            lambda: rng.randrange(100),
            lambda: np.arange(4.0) + number,
            lambda: np.arange(12.0).reshape(3, 4) + number,
            lambda: torch.arange(4.0) + number,
            lambda: np.arange(rng.choice([255.0, 256.0, 600.0])) + number,  # around the size from which one is cut
            lambda: np.random.default_rng(rng.randrange(100)),
            lambda: {rng.randrange(9)},
            lambda: bytearray(rng.choice([3, 1025])),
        ]
        inner = lambda: self.new(depth - 1)  # noqa: E731
        nested = [
            lambda: [inner(), inner()],
            lambda: {"a": inner(), 3: inner()},
            lambda: collections.deque([inner()], 3),
            lambda: (inner(), inner()),
            lambda: Pair(inner(), 1),
            lambda: Slot(inner(), inner()),
            lambda: Thing(inner()),
            lambda: [inner()] * 3,
            lambda: np.array([None, 1], object),
            self.long,
            self.chain,
        ]
        return rng.choice(simple + nested * 2 * (depth > 0))()

    def long(self):
        rng, count = self.rng, bulk.MANY + self.rng.choice([-1, 0, 1])
        frames, table = [np.full(4, float(n)) for n in range(count + 1)], np.zeros((count, 4))
        row = rng.choice(
            [
                lambda n: frames[n],
                lambda n: table[n],
                lambda n: torch.full((4,), float(n)),
                lambda n: {"obs": frames[n], "next": frames[n + 1], "n": n},
                lambda n: Pair(frames[n], [n]),
                lambda n: Slot(n, frames[n] if n % 2 else None),
                lambda n: Thing(n),
            ]
        )
        rows = list(map(row, range(count)))
        return rng.choice([list, tuple, collections.deque, lambda rows: {(n, 0): row for n, row in enumerate(rows)}])(
            rows
        )

    def chain(self):
        link = None
        for _ in range(self.rng.choice([3, 45])):
            link = Slot(link, 1)
        return link

    def put(self, value):
        rng = self.rng
        holders = [
            one
            for one in self.editable()
            if isinstance(one, dict | list | collections.deque | Slot | Thing)
            or getattr(one, "dtype", None) == np.dtype(object)
        ]
        holder = rng.choice(holders if rng.random() < 0.3 else holders[:8])
        keys = [key for key, _ in children(holder)]
        if isinstance(holder, Slot | Thing):
            setattr(holder, rng.choice([*keys, "c"]), value)
        elif isinstance(holder, dict):
            holder[rng.choice([*keys, "new", "newer"])] = value
        elif keys and (isinstance(holder, np.ndarray) or rng.random() < 0.5):
            holder[rng.choice(keys)] = value
        else:
            holder.append(value)

    def edit(self, value):
        if is_array(value):
            value[..., -1] += 1
        elif isinstance(value, np.random.Generator):
            value.random()
        elif isinstance(value, set | bytearray):
            (value.add if isinstance(value, set) else value.append)(self.rng.randrange(9))
        elif isinstance(value, list | collections.deque) and value:
            self.rng.choice([value.pop, value.reverse, lambda: value.__delitem__(0)])()
        elif isinstance(value, dict) and value:
            del value[self.rng.choice(list(value))]
        elif isinstance(value, Slot | Thing):
            value.a = self.rng.randrange(100)

    def view(self, array):
        views = [lambda: array[1:], lambda: array[::2], lambda: array[-1] if array.ndim > 1 else array[:1]]
        if isinstance(array, np.ndarray):
            views += [lambda: array.T, lambda: torch.from_numpy(array)]
        else:
            views += [array.numpy]
        found = self.rng.choice(views)()
        return found if len(found) else array

    def act(self):
        rng, choice = self.rng, self.rng.random()
        if choice < 0.3:
            self.edit(self.pick())
        elif choice < 0.45:
            self.put(self.new(1))
        elif choice < 0.7:
            self.put(self.pick())
        elif choice < 0.85:
            value = self.pick()
            self.put(self.view(value) if is_array(value) else value)
        elif choice < 0.9:
            self.put(rng.choice(self.held_constants))
        elif self.aliases and (alias := rng.choice(self.aliases)) is not None:
            inside = identity(alias) in map(identity, reachable(self.state.values()))
            self.edit(alias) if inside else None

    @property
    def held_constants(self):
        """Those that `state` reached at the start. Of any other, a restart could not know that it is the same."""
        if not self.aliases:
            return self.constants
        return [one for one, inside in zip(self.constants, self.at_start, strict=True) if inside] or [0]

    def start(self):
        inside = reachable(self.state.values())
        self.at_start = [any(one is other for other in inside) for one in self.constants]

    def step(self, number):
        self.rng = random.Random(f"{self.seed}/{number}")
        for _ in range(3):
            self.act()

    def result(self):
        inside = set(map(identity, reachable(self.state.values())))
        aliases = [one if identity(one) in inside else None for one in self.aliases]
        known = [one for one, at_start in zip(self.constants, self.at_start, strict=True) if at_start]
        return describe([*self.state.values(), *known, *aliases]), describe(self.constants)
