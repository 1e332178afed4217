"""The *givens* of a start: its source, its arguments, the variables and files that those name, and its configs.

They tell an edit from noise. A requeued job has the givens that it had before, so whatever it sets up differently was
drawn. If they differ, a person has been there, and what that person typed is among them. A file that the program
itself writes, such as a log or a copy of its config, is an *output* and tells of no person.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import hashlib
import linecache
import os
import random
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from savegame.state.census.entrances import users_frames
from savegame.state.objects import frames, records, territory
from savegame.state.objects.lineage import inherits, package
from savegame.state.objects.naming import CONFIG_CLASS, CONFIG_NAME
from savegame.state.start import seeding

_PROCESS, _CONFIGS, _SCRIPT, _FILES, _OUTPUTS = "process", "configs", "script", "files", "outputs"
_TOKEN = uuid.uuid4().hex
_LARGEST_FILE = 1 << 20  # a larger one holds data
_OF_SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin", ".env", ".txt", "")
_MOST_ENTRIES = 10_000  # of a config
_LITERAL = re.compile(r""""([^"\n]*)"|'([^'\n]*)'""")
_NUMBER = re.compile(r"(?<![\w.])(?:\d[\d_]*\.?[\d_]*|\.\d+)(?:[eE][-+]?\d+)?")
_UNSEEDED = re.compile(r"\b(?:default_rng|RandomState|Random|SeedSequence)\(\)|urandom|SystemRandom|\bsecrets\.")
_FIRST_KEY = re.compile(r"\b(?:PRNGKey|key|Rngs)\((\d+)\)")  # of JAX
# A launcher sets these anew for each process or each job, so no person has edited them.
_OF_LAUNCH = {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
    *("TORCHELASTIC_RESTART_COUNT", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
}
_SEED_NAME = re.compile(r"(.*[._])?seed", re.I)


def digest_of(text: str) -> str:
    """Return what tells a text from another, and does not give it away. Equal runs have equal digests."""
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8, salt=b"savegame").hexdigest()


class Givens:
    """Those of this process, as they are now. `own_packages` are the user's, though they are installed."""

    def __init__(self, own_packages: tuple[str, ...] = ()) -> None:
        running = users_frames(own_packages)
        namespaces = [*territory.users_modules(), *(frame.f_globals for frame in running)]
        self._running = "\n".join(dict.fromkeys(_source_of(one.f_code.co_filename, one.f_globals) for one in running))
        files = sorted({file for one in namespaces if type(file := one.get("__file__")) is str})
        sources = [*(_source_of(file, {}) for file in files), self._running]
        self.literals = set[str]().union(*map(_literals_in, sources))
        self.arguments = dict(_arguments())
        self.named = {name: os.environ[name] for name in sorted({*self.literals, "WORLD_SIZE"} & os.environ.keys())}
        self.texts = {
            "source": "\n".join(sources),
            "arguments": "\n".join(sys.argv),
            "environment": "\n".join(f"{name}={text}" for name, text in self.named.items() if name not in _OF_LAUNCH),
        }
        self.files = dict(_named_files({*self.literals, *self.arguments.values(), *self.named.values()}, files))
        self.is_notebook = any("get_ipython" in one for one in namespaces)
        self.variables: dict[str, Any] = {}  # the plain values of the program's variables and configs, by path
        configs: dict[str, Any] = {}
        for frame in reversed(running):
            for name, value in {**frame.f_globals, **frames.variables_of(frame)}.items():
                if _is_scalar(value) and type(value) in (int, str) and name[:2] != "__":
                    self.variables[name] = value
                configs.update(_entries_of(name, value) if _is_config(name, value) else ())
        self.variables |= configs
        self.constants = {
            f"{territory.name_of(one)}.{name}": value
            for one in namespaces
            for name, value in list(one.items())
            if type(value) is str and name[:2] != "__"
        }
        self.is_noisy = _has_drawn_unseeded() or any(map(_draws_unseeded, sources))
        self.digests = {name: digest_of(text) for name, text in self.texts.items()}
        self.digests[_CONFIGS] = digest_of(ascii([pair for pair in configs.items() if type(pair[1]) is not str]))
        self.digests[_FILES] = " ".join(map(digest_of, self.files.values()))
        self.digests[_SCRIPT] = digest_of(os.path.basename(str(_main_file())))
        self.digests[_PROCESS] = digest_of(f"{_TOKEN} {os.getpid()}")

    def leave_out(self, is_output: Callable[[Path], bool]) -> None:
        """Say which of the files are outputs."""
        outputs = [self.files.pop(file) for file in list(self.files) if is_output(file)]
        digests = {*self.digests.get(_OUTPUTS, "").split(), *map(digest_of, outputs)}
        self.digests[_OUTPUTS] = " ".join(sorted(digests.difference(map(digest_of, self.files.values()))))

    def seeds(self) -> dict[str, int]:
        """Return the variables that say they are seeds, and the number from which JAX's first key is made."""
        found = {name: one for name, one in self.variables.items() if type(one) is int and _SEED_NAME.fullmatch(name)}
        key = _FIRST_KEY.search(self._running) if "jax" in sys.modules else None
        return {**found, "the first key": int(key[1])} if key else found

    def since(self, then: Mapping[str, str]) -> Since:
        """Compare with the digests of an earlier start. A checkpoint of an earlier format has none."""
        changed = [text for name, text in self.texts.items() if then.get(name) != self.digests[name]]
        if edited := self._edited_files(then):
            changed.append("\n".join(text for text in self.files.values() if digest_of(text) in edited))
        has_other_config = then.get(_CONFIGS) != self.digests[_CONFIGS] and not self.is_noisy
        is_same_process = then.get(_PROCESS) == self.digests[_PROCESS]
        is_revised = bool(changed or has_other_config) and then.get(_SCRIPT) in (None, self.digests[_SCRIPT])
        if is_same_process:  # a function may be called again with other arguments
            changed.append(self._running)
        return Since(bool(changed) or has_other_config, self.is_noisy, "\n".join(changed), is_revised)

    def has_other_texts(self, then: Mapping[str, str]) -> bool:
        has_other_files = _FILES in then and bool(self._edited_files(then))
        return has_other_files or any(then.get(name, self.digests[name]) != self.digests[name] for name in self.texts)

    def _edited_files(self, then: Mapping[str, str]) -> set[str]:
        """Return the digests of the files that are no outputs, and whose text the earlier start did not have."""
        known = f"{then.get(_FILES, '')} {self.digests.get(_OUTPUTS, '')}"
        return set(self.digests[_FILES].split()).difference(known.split())


@dataclasses.dataclass
class Since:
    """How this start differs from the one that wrote a checkpoint."""

    is_edited: bool = True
    is_noisy: bool = False  # its set-up has drawn from a generator that it did not seed
    changed: str = ""  # the text of the givens that differ
    is_revised: bool = True  # it is the same set-up with edits, and not other code that has made objects to fill

    def has_typed(self, value: Any) -> bool:
        """Return True if all that is in a plain value stands in the givens that differ."""
        if isinstance(value, list | tuple | set | dict):
            return self.is_edited and all(map(self.has_typed, value.values() if isinstance(value, dict) else value))
        if type(value) is str:
            return value in self.changed
        return abs(value) in self._numbers if type(value) in (int, float) else self.is_edited

    @functools.cached_property
    def _numbers(self) -> set[float]:
        texts = {text.replace("_", "") for text in _NUMBER.findall(self.changed) if len(text) < 100}
        return {int(text) if text.isdecimal() else float(text) for text in texts}


def _source_of(file: str, namespace: dict[str, Any]) -> str:
    if "get_ipython" in namespace:  # any cell may have set something up
        return "\n".join(map(str, namespace.get("In", ())))
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)]
    return _read(Path(file)) or "".join(linecache.getlines(file))


def _read(file: Path) -> str:
    """Return the text of a small file, or nothing."""
    try:
        status = file.stat()
        is_small = file.is_file() and 0 < status.st_size <= _LARGEST_FILE
        return _text_of(file.absolute(), status.st_mtime_ns, status.st_size) if is_small else ""
    except (OSError, ValueError):  # the second if it is no text, or no path
        return ""


@functools.lru_cache(maxsize=1024)
def _text_of(file: Path, time: int, size: int) -> str:
    return file.read_text("utf-8")


@functools.lru_cache(maxsize=1024)
def _literals_in(source: str) -> frozenset[str]:
    return frozenset(map("".join, _LITERAL.findall(source)))


@functools.lru_cache(maxsize=1024)
def _draws_unseeded(source: str) -> bool:
    return _UNSEEDED.search(source) is not None


def _arguments() -> Iterator[tuple[str, str]]:
    """Yield each value on the command line, with its option or else its position."""
    for position, word in enumerate(sys.argv[1:], 1):
        option, is_joined, value = word.partition("=")
        if is_joined:
            yield option, value
        elif not word.startswith("--"):
            yield sys.argv[position - 1] if sys.argv[position - 1].startswith("--") else str(position), word


def _named_files(words: set[str], sources: list[str]) -> Iterator[tuple[Path, str]]:
    """Yield the path and the text of each file that these words name, as a path or as a stem in a folder of theirs."""
    homes = [Path(), *dict.fromkeys(Path(file).parent for file in sources if file == _main_file())]
    entries = [one for home in homes for one in _entries(home) if one.name in words or one.stem in words]
    entries += (one for folder in list(entries) for one in _entries(folder) if one.name in words or one.stem in words)
    paths = {home / word for word in words if os.sep in word and "." in word[-6:] for home in homes}
    for file in sorted({*entries, *paths}):
        if file.suffix in _OF_SETTINGS and (text := _read(file)):
            yield file.resolve(), text


def _main_file() -> Any:
    return getattr(sys.modules.get("__main__"), "__file__", None)


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as listing:
        return [folder / entry.name for entry, _ in zip(listing, range(_MOST_ENTRIES), strict=False)]
    return []


def _is_config(name: str, value: Any) -> bool:
    cls = type(value)
    if inherits(cls, [argparse.Namespace]) or package(cls) == "omegaconf":
        return True
    is_named_so = CONFIG_NAME.fullmatch(name) or CONFIG_CLASS.fullmatch(cls.__name__ if type(cls) is type else "")
    return bool(is_named_so) and (cls is dict or records.record_kind(cls) in ("object", "namespace"))


def _is_scalar(value: Any) -> bool:
    """Return whether a value is a string or a number that can be printed. Python refuses a very large integer."""
    cls = type(value)
    return cls is str or cls is float or cls is bool or (cls is int and value.bit_length() <= 1024)


def _entries_of(name: str, config: Any) -> Iterator[tuple[str, Any]]:
    unvisited = [(name, config)]
    for (path, value), _ in zip(unvisited, range(_MOST_ENTRIES), strict=False):
        if package(type(value)) == "omegaconf" and sys.modules["omegaconf"].OmegaConf.is_config(value):
            value = sys.modules["omegaconf"].OmegaConf.to_container(value)
        if _is_scalar(value):
            yield path, value
        elif any(type(value) is cls for cls in (dict, list, tuple)) and len(value) <= _MOST_ENTRIES:
            pairs = value.items() if type(value) is dict else enumerate(value)
            unvisited += ((f"{path}.{key}", inner) for key, inner in pairs if _is_scalar(key))
        elif inherits(type(value), [argparse.Namespace]) or records.record_kind(type(value)) in ("object", "namespace"):
            unvisited += ((f"{path}.{key}", inner) for key, inner in records.fields_of(value).items())


def _has_drawn_unseeded() -> bool:
    """Return whether a global generator that was never seeded has been drawn from.

    Seeding from the system leaves a Mersenne Twister at the end of its block, where no draw does.
    """
    numpys = np.random.get_state(legacy=False)
    if numpys["state"].get("pos", 624) < 623 and seeding.numpy_seed(numpys) is None:
        return True
    return random.getstate()[1][-1] < 624 and seeding.python_seed(random) is None
