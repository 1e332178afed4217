"""Finds a few rules for `rename=` that turn given saved names into given live ones."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Collection, Iterator, Mapping

from savegame.transfer import naming
from savegame.transfer.naming import Rule, parts_of

_MOST_RULES = 16


def rules_for(
    pairs: Mapping[str, str],
    saved: Collection[str],
    live: Collection[str],
    unpaired: Collection[str],
    given: Mapping[str, str],
) -> dict[str, str]:
    """Return rules that make these pairs. Each is tried out, and must neither make another pair nor undo one.

    Args:
        pairs: The live name for each saved name that is to get one.
        saved: All of the source's names.
        live: All of the module's names.
        unpaired: The saved names that fill no weight so far.
        given: The user's own rules, none of which may be replaced.
    """
    rules: dict[str, str] = {}
    spare, targets = set(unpaired), set(map(naming.bare, live))
    untouched = dict.fromkeys(saved)  # the first rule that fits a name wins

    def is_right(old: str, new: str) -> bool:
        if old in pairs:
            return new == naming.unwrapped(pairs[old])
        return old in spare and naming.bare(new) not in targets

    def renamed_by(rule: Rule) -> list[str]:
        """Return the names that a rule changes, or none if it gets any of them wrong."""
        renamer, moved = naming.Renamer(dict([rule])), []
        for old in untouched:
            if (new := renamer(old)) is not None:
                if not is_right(old, new):
                    return []
                moved.append(old)
        return moved

    for name in pairs:
        if name not in untouched or len(rules) == _MOST_RULES:
            continue
        tried = {rule: renamed_by(rule) for rule in _candidates(name, pairs[name]) if rule[0] not in given}
        usable = [rule for rule, moved in tried.items() if name in moved]
        if usable:
            widest = max(usable, key=lambda rule: sum(old in pairs for old in tried[rule]))
            rules[widest[0]] = widest[1]
            for old in tried[widest]:
                del untouched[old]
    return rules


def _candidates(old_name: str, new_name: str) -> Iterator[Rule]:
    """Yield the rules that turn one name into the other, the plainest first."""
    old, new = parts_of(old_name), parts_of(new_name)
    start, new_start = (text.split(".") if text else [] for text in naming.difference(old_name, new_name))
    for kept in range(len(old) - len(start) + 1):
        yield ".".join(old[: len(start) + kept]), ".".join(new[: len(new_start) + kept])
    pattern, replacement = [], []
    blocks = difflib.SequenceMatcher(None, start, new_start, autojunk=False).get_opcodes()
    for (kind, old_from, old_to, new_from, new_to), following in itertools.zip_longest(blocks, blocks[1:]):
        before, after = start[old_from:old_to], new_start[new_from:new_to]
        if kind == "equal":
            # A * needs a part after it to end at. Where parts are only added, that is the last one in common.
            anchor = before[-1:] if following is None or following[0] == "insert" else []
            before = after = ["*", *anchor] if len(before) > len(anchor) else anchor
        pattern += before
        replacement += after
    yield ".".join(pattern), ".".join(replacement)
