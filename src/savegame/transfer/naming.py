"""Takes weight names apart, applies `rename=`, and pairs a source's names with a module's."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

log = logging.getLogger("savegame")

Rename = Mapping[str, str] | Callable[[str], str | None]
Rule = tuple[str, str]  # the start of a name, and what replaces it

_ALWAYS_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


def bare(name: str) -> str:
    """Drop every part that a wrapper could have added. "module" may also be a real name, so this is a last resort."""
    *owners, last = name.split(".")
    return ".".join([*(part for part in owners if part not in (*_ALWAYS_WRAPPERS, "module")), last])


def unwrapped(name: str) -> str:
    """Drop the parts that torch.compile adds anywhere, and that DDP adds in front."""
    return re.sub(r"^(module\.)+", "", ".".join(part for part in name.split(".") if part not in _ALWAYS_WRAPPERS))


def parts_of(name: str) -> list[str]:
    """Split "module.actor.0.weight" into `["actor", "0", "weight"]`."""
    return unwrapped(name).split(".")


def words_of(name: str) -> list[str]:
    """Split "targetNet.obs_norm1" into `["target", "net", "obs", "norm", "1"]`."""
    return [word.lower() for word in _WORD.findall(name)]


def is_target(name: str) -> bool:
    """Return True if a name is that of a target network: the lagging copy of the online network, which is trained."""
    is_marked = not {"target", "targ"}.isdisjoint(words_of(name))
    return is_marked or any(part.endswith("_old") for part in name.split("."))  # as in Tianshou


def difference(old_name: str, new_name: str) -> Rule:
    """Take the common end off two names: "actor.0.bias" and "pi.net.0.bias" give `("actor", "pi.net")`."""
    old, new = parts_of(old_name), parts_of(new_name)
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    return ".".join(old), ".".join(new)


class Renamer:
    """The user's `rename=` as a function. `unused` lists the rules that have not fitted any name yet.

    Rules replace the start of a name, in whole parts. Each `*` carries over, and the first rule that fits wins.
    """

    def __init__(self, rename: Rename | None) -> None:
        self._function = rename if callable(rename) else None
        rules: Any = {} if rename is None or callable(rename) else rename
        if not isinstance(rules, Mapping) or not all(isinstance(text, str) for rule in rules.items() for text in rule):
            raise TypeError(f'rename must be a dict such as {{"actor": "pi"}}, or a function of a name, not {rename!r}')
        self._rules = []
        for old, new in rules.items():
            if new.count("*") > old.count("*"):
                raise ValueError(f"rename: {new!r} has more * than {old!r}. Each * repeats what the key's matched.")
            start = "(.+?)".join(map(re.escape, old.strip(".").split("*")))
            self._rules.append((old, re.compile(rf"{start}(?:\.|$)" if start else ""), new.strip(".").split("*")))
        self.unused = list(rules)

    def __call__(self, name: str) -> str | None:
        """Return the new name, or None if the name stays."""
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
    """Return the saved name for each live name that has one, and what the other saved names were renamed to."""
    renamed = {name: renamer(name) for name in saved}
    for old in renamer.unused:
        log.warning("rename=%r names nothing in the source.", old)
    pairs: dict[str, str] = {}
    left = {name: new or name for name, new in renamed.items()}
    # A weight that was renamed displaces one that had the name already.
    for was_renamed in (True, False):
        for form in (str, unwrapped, bare):
            free = _group_by(form, {name: name for name in live if name not in pairs})
            offers = _group_by(form, {name: new for name, new in left.items() if bool(renamed[name]) == was_renamed})
            for key, names in offers.items():
                if len(names) > 1 and form is str and key in free:
                    raise ValueError(f"rename turns both {names[0]} and {names[1]} into {key}. Drop one of the rules.")
                if len(names) == len(free.get(key, ())) == 1:
                    pairs[free[key][0]] = names[0]
                    del left[names[0]]
    return pairs, left


def _group_by(form: Callable[[str], str], texts: Mapping[str, str]) -> dict[str, list[str]]:
    """Group the keys of `texts` by what `form` makes of their values."""
    groups: dict[str, list[str]] = {}
    for name, text in texts.items():
        groups.setdefault(form(text), []).append(name)
    return groups
