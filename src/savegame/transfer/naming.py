"""Pairs a source's weight names with a module's, and suggests the renaming that would pair more."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

log = logging.getLogger("savegame")

Rename = Mapping[str, str] | Callable[[str], str | None]

_ALWAYS_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def bare(name: str) -> str:
    """Without any part that a wrapper could have added. "module" may also be a real name, so this is a last resort."""
    *owners, last = name.split(".")
    return ".".join([*(part for part in owners if part not in (*_ALWAYS_WRAPPERS, "module")), last])


def unwrapped(name: str) -> str:
    """Without the parts that torch.compile adds anywhere, and that DDP adds in front."""
    return re.sub(r"^(module\.)+", "", ".".join(part for part in name.split(".") if part not in _ALWAYS_WRAPPERS))


class Renamer:
    """Rules replace the start of a name, in whole parts. Each `*` carries over, and the first rule that fits wins."""

    def __init__(self, rename: Rename | None) -> None:
        self._function = rename if callable(rename) else None
        rules: Any = {} if rename is None or callable(rename) else rename
        if not isinstance(rules, Mapping) or not all(isinstance(text, str) for rule in rules.items() for text in rule):
            raise TypeError(f'rename must be a dict such as {{"actor": "pi"}}, or a function of a name, not {rename!r}')
        self._rules = []
        for old, new in rules.items():
            if new.count("*") > old.count("*"):
                raise ValueError(f"rename: {new!r} has more * than {old!r}")
            start = "(.+?)".join(map(re.escape, old.strip(".").split("*")))
            self._rules.append((old, re.compile(rf"{start}(?:\.|$)" if start else ""), new.strip(".").split("*")))
        self.unused = list(rules)

    def __call__(self, name: str) -> str | None:
        """The new name, or None if the name stays."""
        if self._function is not None:
            new = self._function(unwrapped(name))
            return None if new == unwrapped(name) else new
        for old, start, (first, *pieces) in self._rules:
            if match := start.match(unwrapped(name)) or start.match(name):
                self.unused = [other for other in self.unused if other != old]
                head = first + "".join(star + piece for star, piece in zip(match.groups(), pieces, strict=False))
                return ".".join(filter(None, (head, match.string[match.end() :])))
        return None


def pair(saved: Iterable[str], live: Collection[str], renamer: Renamer) -> tuple[dict[str, str], dict[str, str]]:
    """The source's name for each of the module's that has one, and what the source's other names were turned into."""
    renamed = {name: renamer(name) for name in saved}
    for old in renamer.unused:
        log.warning("rename=%r names nothing in the source.", old)
    pairs: dict[str, str] = {}
    left = {name: new or name for name, new in renamed.items()}
    # A weight that was renamed displaces one that had the name already.
    for was_renamed in (True, False):
        for form in (str, unwrapped, bare):
            free = _by(form, {name: name for name in live if name not in pairs})
            offers = _by(form, {name: new for name, new in left.items() if bool(renamed[name]) == was_renamed})
            for key, names in offers.items():
                if len(names) > 1 and form is str and key in free:
                    raise ValueError(f"rename turns both {names[0]} and {names[1]} into {key}")
                if len(names) == len(free.get(key, ())) == 1:
                    pairs[free[key][0]] = names[0]
                    del left[names[0]]
    return pairs, left


def _by(form: Callable[[str], str], names: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, text in names.items():
        groups.setdefault(form(text), []).append(name)
    return groups
