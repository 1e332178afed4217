"""What a rank restores of a checkpoint that fewer ranks saved."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from savegame.format import manifest
from savegame.format.manifest import RANDOM_ITEM, TRAINING_ITEM, Gap, Item, Manifest
from savegame.format.paths import matches, top_of
from savegame.loop.report import ResumeReport
from savegame.state.capturing.capture import Capture, OwnPlace
from savegame.state.objects import generators
from savegame.state.tracker import look_once


class Newcomer:
    """A rank that the checkpoint does not have.

    It restores rank 0's items, apart from what each rank has for itself. That stays as the script built it.

    There are three exceptions: weights and optimizers are never left untrained, an item that was the same on all ranks
    stays so, and of a loop that found its own state only the envs and the generators count as a rank's own.
    """

    def __init__(self, contents: Manifest, state: Mapping[str, Any], rank: int) -> None:
        capture = look_once(state)
        first = contents.ranks[0] if contents.ranks else {}
        self.saved = {
            name: item
            for name, item in contents.items_of(0).items()
            if name not in first or name in (*state, TRAINING_ITEM)
        }
        own = {name: places for name, places in capture.own.items() if not _same_everywhere(contents, name)}
        own = {name: list(_around_jax_arrays(places, name, capture, contents)) for name, places in own.items()}
        self.fresh = [place.path for places in own.values() for place in places if not place.trained]
        self._copied = [place.path for places in own.values() for place in places if place.trained]
        self._generators = [pair for name in own for pair in capture.generators.get(name, ())]
        self._globals = not _same_everywhere(contents, RANDOM_ITEM)
        if self._globals:
            self.saved.pop(RANDOM_ITEM, None)
        else:
            self.saved[RANDOM_ITEM] = first[RANDOM_ITEM]
        self._salt = f"{contents.step}/{rank}"

    def finish(self, report: ResumeReport) -> None:
        """Seed this rank's own generators afresh, and add its gaps to the report.

        Scripts seed all ranks alike or by their number, and neither gives a stream that no rank has used.
        """
        report.skipped = [path for path in report.skipped if path not in self.fresh]
        afresh = [*self.fresh, "the global generators"] if self._globals else self.fresh
        if afresh:
            report.gaps.append(Gap("", f"new to the run, with a fresh start for {', '.join(afresh)}"))
        if self._copied:
            report.gaps.append(Gap("", f"new to the run, with rank 0's {', '.join(self._copied)}"))
        for path, generator in self._generators:
            self._reseed(generator, path)
        if self._globals:
            random.seed(self._seed("python", random.getrandbits(64)))
            np.random.seed(self._seed("numpy", np.random.bytes(8)) % 2**32)
            if torch := sys.modules.get("torch"):
                torch.manual_seed(self._seed("torch", torch.initial_seed()))

    def _seed(self, path: str, drawn: Any) -> int:
        return xxhash.xxh3_64_intdigest(repr((self._salt, path, drawn)).encode()) >> 1

    def _reseed(self, generator: Any, path: str) -> None:
        if isinstance(generator, random.Random):
            generator.seed(self._seed(path, generator.getrandbits(64)))
        elif isinstance(generator, np.random.RandomState):
            bits = generator._bit_generator
            generator.set_state(np.random.RandomState(type(bits)(self._seed(path, bits.random_raw()))).get_state(False))
        elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
            bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
            generators.set_state(generator, generators.state_of(type(bits)(self._seed(path, bits.random_raw()))))
        else:
            generator.manual_seed(self._seed(path, generator.initial_seed()))


def _around_jax_arrays(places: list[OwnPlace], name: str, capture: Capture, contents: Manifest) -> Iterator[OwnPlace]:
    """Yield an item's places. One that holds JAX arrays of all ranks is trained, but for its generators and envs."""
    saved = contents.items_of(0).get(name)
    specs = [*(array.spec() for array in capture.items[name].arrays), *(saved.arrays if saved else ())]
    common = [spec.name for spec in specs if spec.kind == "jax" and (spec.traits or {}).get("place", {}).get("spans")]
    for place in places:
        if place.trained or not any(matches(path, place.path) for path in common):
            yield place
            continue
        yield OwnPlace(place.path, trained=True)
        inner = {capture.graph.path(node) for node, met in capture.contexts.objects.items() if met.handler.per_rank}
        outermost = (path for path in sorted(inner) if top_of(path, inner) == path)
        yield from (OwnPlace(path, trained=False) for path in outermost if matches(path, place.path))


def _same_everywhere(contents: Manifest, name: str) -> bool:
    copies = [items.get(name) for items in contents.ranks]
    return len(copies) > 1 and None not in copies and len({_fingerprint(item) for item in copies if item}) == 1


def _fingerprint(item: Item) -> bytes:
    return manifest.to_json(
        [
            getattr(item.graph, "tree", item.graph),
            [spec.shape for spec in item.arrays],
            [f.content_hash for f in item.files],
        ]
    )
