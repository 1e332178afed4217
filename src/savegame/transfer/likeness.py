"""Tells from names and shapes which of a source's weights a module has under other names.

A name such as `actor.obs_norm._mean` has *parts*, between its dots. The last part is its *leaf*, and the others name
its *layer*. A part has *words*: `obs` and `norm`. Pairs are dicts from a saved name to a live one.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from savegame.transfer import naming
from savegame.transfer.naming import Rule, parts_of

Shapes = Mapping[str, str]  # by name
Pairs = dict[str, str]

_SHORTEST_ABBREVIATION = 4


@dataclass(frozen=True)
class _Match:
    """Two names that may be one weight's."""

    saved: str
    live: str
    shared: int  # how many parts their layers have in common
    rule: Rule  # what differs, once their common end is taken off


def pair_by_parts(saved: Shapes, live: Shapes, unexpected: list[str], missing: list[str]) -> Pairs:
    """Pair the names that are more like each other than like any other. Shapes only decide between equals."""
    matches = list(_matches(saved, live, unexpected, missing))
    matches = _best_of_both(matches, {match: match.shared for match in matches})
    fit: Counter[Rule] = Counter()
    for match in matches:
        fit[match.rule] += 1 if saved[match.saved] == live[match.live] else -1
    best = _best_of_both(matches, {match: fit[match.rule] for match in matches})
    uses = Counter(end for match in best for end in (("saved", match.saved), ("live", match.live)))
    sure = {match for match in best if uses["saved", match.saved] == uses["live", match.live] == 1}
    doubtful = {match.rule for match in matches if match not in sure}
    fitting = {match.rule for match in sure if saved[match.saved] == live[match.live]}
    return {
        match.saved: match.live
        for match in best
        if match.rule not in doubtful and (match.rule in fitting or not _replaces_a_part(match))
    }


def pair_by_words(spare: Shapes, missing: Shapes, known: Pairs) -> Pairs:
    """Pair more layers, by their words and by which of the source's networks the `known` pairs come from.

    Once `actor` has been taken and `critic` passed over, `obs_normalizer` is `actor_obs_normalizer` or `obs_norm`, and
    not `critic_obs_normalizer`.
    """
    taken_words, filled_words = _layer_words(known), _layer_words(known.values())
    taken_endings = set(map(_ending, known))
    passed_over = _layer_words(name for name in spare if _ending(name) in taken_endings)
    passed_over -= taken_words | _layer_words(missing)
    saved_layers = _by_layer(spare)
    saved_words = {layer: set(naming.words_of(layer)) for layer in saved_layers}

    chosen: dict[str, str] = {}  # a live layer -> the saved one
    for layer, leaves in _by_layer(missing).items():
        own_words = {word for word in naming.words_of(layer) if word not in filled_words and not word.isdigit()}
        scores = {
            other: len(words & taken_words)
            for other, words in saved_words.items()
            if own_words
            and saved_layers[other].items() <= leaves.items()
            and not words & passed_over
            and all(_has_word(words, word) for word in own_words)
            and _digits(other) == _digits(layer)
        }
        best = [other for other, score in scores.items() if score == max(scores.values())]
        if len(best) == 1:
            chosen[layer] = best[0]
    uses = Counter(chosen.values())
    return {
        f"{other}.{leaf}": f"{layer}.{leaf}"
        for layer, other in chosen.items()
        if uses[other] == 1
        for leaf in saved_layers[other]
    }


def alternatives(spare: Shapes, missing: Shapes) -> list[Pairs]:
    """Return the ways to fill one part of the module, where several parts of the source fit it equally well.

    Only the user can choose between them, as between `q1` and `q2`. The part is the largest that has such ways.
    """
    missing_by_ending = defaultdict(list)
    for name in missing:
        missing_by_ending[_ending(name)].append(name)
    by_rule: dict[Rule, Pairs] = defaultdict(dict)
    for name in spare:
        for other in missing_by_ending[_ending(name)]:
            if _numbers_agree(name, other):
                by_rule[naming.difference(name, other)][name] = other
    ways: dict[frozenset[str], list[Pairs]] = defaultdict(list)  # by the live names that they fill
    for pairs in by_rule.values():
        if all(spare[name] == missing[other] for name, other in pairs.items()):
            ways[frozenset(pairs.values())].append(pairs)
    contested = [filled for filled in ways if len(ways[filled]) > 1]
    return ways[max(contested, key=len)] if contested else []


def _matches(saved: Shapes, live: Shapes, unexpected: list[str], missing: list[str]) -> Iterator[_Match]:
    """Yield the pairs where one name only adds parts to the other, or where they share a part and one was replaced."""
    saved_parts, live_parts = _layer_parts(saved), _layer_parts(live)
    missing_by_ending = defaultdict(list)
    for name in missing:
        missing_by_ending[_ending(name)].append((name, _layer_parts([name])))
    for name in unexpected:
        parts = _layer_parts([name])
        for other, other_parts in missing_by_ending[_ending(name)]:
            lost, gained, shared = parts - other_parts, other_parts - parts, len(parts & other_parts)
            # A part that both sides know, such as "critic" or "k_proj", names another layer and has not been renamed.
            if lost and gained and (not shared or lost & live_parts or gained & saved_parts):
                continue
            if _numbers_agree(name, other):
                yield _Match(name, other, shared, naming.difference(name, other))


def _best_of_both(matches: list[_Match], scores: Mapping[_Match, int]) -> list[_Match]:
    """Return the matches that no other match of either of their names beats."""
    for_saved: dict[str, int] = {}
    for_live: dict[str, int] = {}
    for match in matches:
        for_saved[match.saved] = max(scores[match], for_saved.get(match.saved, scores[match]))
        for_live[match.live] = max(scores[match], for_live.get(match.live, scores[match]))
    return [match for match in matches if scores[match] == for_saved[match.saved] == for_live[match.live]]


def _replaces_a_part(match: _Match) -> bool:
    old, new = set(parts_of(match.saved)), set(parts_of(match.live))
    return bool(old - new and new - old)


def _by_layer(shapes: Shapes) -> dict[str, dict[str, str]]:
    """Turn `{"a.b.weight": shape}` into `{"a.b": {"weight": shape}}`."""
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name, shape in shapes.items():
        layer, _, leaf = name.rpartition(".")
        layers[layer][leaf] = shape
    return layers


def _layer_parts(names: Iterable[str]) -> set[str]:
    return {part for name in names for part in parts_of(name)[:-1]}


def _layer_words(names: Iterable[str]) -> set[str]:
    return {word for part in _layer_parts(names) for word in naming.words_of(part)}


def _has_word(words: set[str], wanted: str) -> bool:
    """Return True if `wanted` is among the words, where "norm" counts as "normalizer" and the other way round."""
    for word in words:
        short, long = sorted((word, wanted), key=len)
        if short == long or (len(short) >= _SHORTEST_ABBREVIATION and long.startswith(short)):
            return True
    return False


def _digits(layer: str) -> list[str]:
    return [word for word in naming.words_of(layer) if word.isdigit()]


def _numbers(name: str) -> list[str]:
    return [part for part in parts_of(name) if part.isdigit()]


def _numbers_agree(name: str, other: str) -> bool:
    """Compare the layer numbers from the end, as far as both names have some."""
    return all(a == b for a, b in zip(reversed(_numbers(name)), reversed(_numbers(other)), strict=False))


def _ending(name: str) -> tuple[str, ...]:
    """Return the leaf and the last layer number, which two names of one weight have in common.

    A `_param` at the end says nothing. It frees the plain name for a property.
    """
    return parts_of(name)[-1].removesuffix("_param"), *_numbers(name)[-1:]
