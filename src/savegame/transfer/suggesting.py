"""Suggests `rename=` rules. A wrong rule loads a layer's weights into another, so a doubtful one is never given."""

from __future__ import annotations

import difflib
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from savegame.transfer import naming

Shapes = Mapping[str, str]  # by name
Rule = tuple[str, str]

_MOST_RULES = 16


@dataclass(frozen=True)
class _Link:
    """Two names that may be one weight's."""

    saved: str
    live: str
    shared: int  # words, without the last
    rule: Rule  # what differs, once their common end is taken off


def hint(
    saved: Shapes, live: Shapes, unexpected: list[str], missing: list[str], given: Mapping[str, str]
) -> str | None:
    """A sentence with rules that pair more of the names, followed by the rules that were `given`."""
    pairs = _by_names(saved, live, unexpected, missing)
    fitting = sum(saved[name] == live[other] for name, other in pairs.items())
    if 2 * fitting < len(pairs) < len(unexpected):
        return None  # most have another size, and the right weights may be among the rest
    rules = _rules(pairs, saved, live, unexpected, given)
    if not rules:
        return None
    return f"If these are the same weights under other names, pass rename={json.dumps({**rules, **given})}."


def example(saved: Shapes, live: Shapes) -> str:
    """For names that support no rule. It names weights only where there is nothing to mix them up with."""
    alike = [{name: other} for name in saved for other in live if saved[name] == live[other]] if len(saved) == 1 else []
    as_in = f", as in {json.dumps(alike[0])}" if len(alike) == 1 else ""
    return f"The names do not tell which weights belong together. Pair them with rename={as_in}."


def _parts(name: str) -> list[str]:
    return naming.unwrapped(name).split(".")


def _by_names(saved: Shapes, live: Shapes, unexpected: list[str], missing: list[str]) -> dict[str, str]:
    """Names that are more like each other than like any other. Shapes only decide between equals."""
    links = list(_links(saved, live, unexpected, missing))
    links = _best_of_both(links, {link: link.shared for link in links})
    fit: Counter[Rule] = Counter()
    for link in links:
        fit[link.rule] += 1 if saved[link.saved] == live[link.live] else -1
    best = _best_of_both(links, {link: fit[link.rule] for link in links})
    uses = Counter(end for link in best for end in (("saved", link.saved), ("live", link.live)))
    sure = {link for link in best if uses["saved", link.saved] == uses["live", link.live] == 1}
    doubtful = {link.rule for link in links if link not in sure}
    fitting = {link.rule for link in sure if saved[link.saved] == live[link.live]}
    return {
        link.saved: link.live
        for link in best
        if link.rule not in doubtful and (link.rule in fitting or not _replaces(link))
    }


def _replaces(link: _Link) -> bool:
    old, new = set(_parts(link.saved)), set(_parts(link.live))
    return bool(old - new and new - old)


def _links(saved: Shapes, live: Shapes, unexpected: list[str], missing: list[str]) -> Iterator[_Link]:
    """Pairs where one name only adds parts to the other, or where they share a part and a word was replaced."""
    saved_words, live_words = _words(saved), _words(live)
    alike = defaultdict(list)
    for name in missing:
        parts = _parts(name)
        alike[_ending(parts)].append((name, parts, set(parts[:-1]), _numbers(parts)))
    for name in unexpected:
        parts = _parts(name)
        words, numbers = set(parts[:-1]), _numbers(parts)
        for other, other_parts, other_words, other_numbers in alike[_ending(parts)]:
            if any(a != b for a, b in zip(reversed(numbers), reversed(other_numbers), strict=False)):
                continue
            lost, gained, shared = words - other_words, other_words - words, len(words & other_words)
            # A word that both sides know, such as "critic" or "k_proj", names another layer and has not been renamed.
            if lost and gained and (not shared or lost & live_words or gained & saved_words):
                continue
            yield _Link(name, other, shared, _difference(parts, other_parts))


def _words(names: Shapes) -> set[str]:
    return {part for name in names for part in _parts(name)[:-1]}


def _numbers(parts: list[str]) -> list[str]:
    return [part for part in parts if part.isdigit()]


def _ending(parts: list[str]) -> tuple[str, ...]:
    return parts[-1], *_numbers(parts)[-1:]


def _difference(old: list[str], new: list[str]) -> Rule:
    common = 0
    while common < min(len(old), len(new)) and old[-1 - common] == new[-1 - common]:
        common += 1
    return ".".join(old[: len(old) - common]), ".".join(new[: len(new) - common])


def _best_of_both(links: list[_Link], scores: Mapping[_Link, int]) -> list[_Link]:
    """The links that no other link of either of their names beats."""
    for_saved: dict[str, int] = {}
    for_live: dict[str, int] = {}
    for link in links:
        for_saved[link.saved] = max(scores[link], for_saved.get(link.saved, scores[link]))
        for_live[link.live] = max(scores[link], for_live.get(link.live, scores[link]))
    return [link for link in links if scores[link] == for_saved[link.saved] == for_live[link.live]]


def _rules(
    pairs: Mapping[str, str], saved: Shapes, live: Shapes, unexpected: list[str], given: Mapping[str, str]
) -> dict[str, str]:
    """Few rules that make these pairs. Each is tried out, and must neither make another pair nor undo one."""
    rules: dict[str, str] = {}
    unpaired, targets = set(unexpected), set(map(naming.bare, live))
    untouched = dict.fromkeys(saved)  # the first rule that fits a name wins

    def is_right(old: str, new: str) -> bool:
        if old in pairs:
            return new == naming.unwrapped(pairs[old])
        return old in unpaired and naming.bare(new) not in targets

    def moves(rule: Rule) -> list[str]:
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
        tried = {rule: moves(rule) for rule in _candidates(_parts(name), _parts(pairs[name])) if rule[0] not in given}
        usable = [rule for rule, moved in tried.items() if name in moved]
        if usable:
            widest = max(usable, key=lambda rule: sum(old in pairs for old in tried[rule]))
            rules[widest[0]] = widest[1]
            for old in tried[widest]:
                del untouched[old]
    return rules


def _candidates(old: list[str], new: list[str]) -> Iterator[Rule]:
    """Rules that turn one name into the other, the plainest first."""
    start, new_start = (text.split(".") if text else [] for text in _difference(old, new))
    for kept in range(len(old) - len(start) + 1):
        yield ".".join(old[: len(start) + kept]), ".".join(new[: len(new_start) + kept])
    pattern, replacement = [], []
    blocks = difflib.SequenceMatcher(None, start, new_start, autojunk=False).get_opcodes()
    for (kind, i, j, k, m), following in itertools.zip_longest(blocks, blocks[1:]):
        ours, theirs = start[i:j], new_start[k:m]
        if kind == "equal":
            # A * needs a part after it to end at. Where parts are only added, that is the last one in common.
            anchor = ours[-1:] if following is None or following[0] == "insert" else []
            ours = theirs = ["*", *anchor] if len(ours) > len(anchor) else anchor
        pattern += ours
        replacement += theirs
    yield ".".join(pattern), ".".join(replacement)
