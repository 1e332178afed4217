"""Suggests the arguments with which a warm start would load the weights that it missed.

A wrong rule loads one layer's weights into another. So rules are recommended only where the names support them, and
where several parts of the source fit equally well, each is offered and the user chooses.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from savegame.transfer import likeness, naming
from savegame.transfer.likeness import Pairs, Shapes
from savegame.transfer.rename_rules import rules_for

_MOST_CHOICES = 8


@dataclass
class Attempt:
    """A warm start that left some of the module's weights missing.

    The names in `saved` start below `item`. A *full* name starts at the top of the source, as with `item=None`.
    """

    item: str
    given: Mapping[str, str]  # the user's rules
    saved: Shapes
    outside: Shapes  # the source's weights that are not below `item`, by full name
    live: Shapes
    paired: Pairs  # from a saved name to a live one
    unexpected: list[str]
    missing: list[str]

    def full(self, name: str) -> str:
        return f"{self.item}.{name}" if self.item else name

    def with_full_names(self, pairs: Pairs) -> Pairs:
        return {self.full(name): other for name, other in pairs.items()}

    def spare(self) -> Shapes:
        """Return the source's weights that fill none of the module's, by full name."""
        return {**{self.full(name): self.saved[name] for name in self.unexpected}, **self.outside}

    def lacking(self) -> Shapes:
        return {name: self.live[name] for name in self.missing}


def hint(attempt: Attempt) -> str | None:
    """Return the arguments that pair more of the names, as advice. Its rules include those that the user gave."""
    pairs: Pairs = {}
    choices: list[Pairs] = []
    for role in _by_role(attempt):
        spare, missing = role.spare(), role.lacking()
        found = _sure_pairs(role)
        pairs |= found
        if not found and not choices:
            # With nothing paired, the item itself may be the wrong one, and the report lists the others.
            choices = likeness.alternatives(spare if attempt.paired else _without(spare, role.outside), missing)
    if pairs and (arguments := _arguments(attempt, pairs)):
        return f"If these are the same weights under other names, pass {arguments}.{_unused_target(attempt, pairs)}"
    offers = [arguments for choice in choices[:_MOST_CHOICES] if (arguments := _arguments(attempt, choice))]
    if len(offers) > 1:
        return "\n  ".join(["Several parts of the source fit, and the names do not tell which. Pass one of:", *offers])
    return None


def example(saved: Shapes, live: Shapes) -> str:
    """Return the advice for names that support no rule. It names weights only if they cannot be mixed up."""
    alike = [{name: other} for name in saved for other in live if saved[name] == live[other]] if len(saved) == 1 else []
    as_in = f", as in {json.dumps(alike[0])}" if len(alike) == 1 else ""
    return f"The names do not tell which weights belong together. Pair them with rename={as_in}."


def _by_role(attempt: Attempt) -> Iterator[Attempt]:
    """Yield the attempt as far as it concerns online networks, and then as far as it concerns target networks.

    A target network has the names and shapes of its online network, and must not be taken for it.
    """
    saved_targets, live_targets = _target_names(attempt.saved), _target_names(attempt.live)
    for is_target in (False, True):
        saved = {name: shape for name, shape in attempt.saved.items() if (name in saved_targets) == is_target}
        live = {name: shape for name, shape in attempt.live.items() if (name in live_targets) == is_target}
        yield replace(
            attempt,
            saved=saved,
            outside={name: shape for name, shape in attempt.outside.items() if naming.is_target(name) == is_target},
            live=live,
            unexpected=[name for name in attempt.unexpected if name in saved],
            missing=[name for name in attempt.missing if name in live],
        )


def _target_names(names: Shapes) -> set[str]:
    """Return the names that are a target network's. If all are, there is nothing to mix them up with."""
    targets = set(filter(naming.is_target, names))
    return targets if len(targets) < len(names) else set()


def _sure_pairs(attempt: Attempt) -> Pairs:
    """Return the pairs that the names support, by full name."""
    inside = likeness.pair_by_parts(attempt.saved, attempt.live, attempt.unexpected, attempt.missing)
    fitting = sum(attempt.saved[name] == attempt.live[other] for name, other in inside.items())
    if 2 * fitting < len(inside) < len(attempt.unexpected):
        return {}  # most have another size, and the right weights may be among the rest
    pairs = attempt.with_full_names(inside)
    known = attempt.with_full_names(attempt.paired) | pairs
    if not known:
        return {}
    spare, missing = _without(attempt.spare(), pairs), _without(attempt.lacking(), pairs.values())
    return pairs | likeness.pair_by_words(spare, missing, known)


def _without(shapes: Shapes, names: Iterable[str]) -> Shapes:
    dropped = set(names)
    return {name: shape for name, shape in shapes.items() if name not in dropped}


def _arguments(attempt: Attempt, pairs: Pairs) -> str | None:
    """Return the arguments that add these pairs, or None if no rules make them. The pairs go by full name."""
    inside = {name: pairs[attempt.full(name)] for name in attempt.saved if attempt.full(name) in pairs}
    if len(inside) < len(pairs) and (rules := _rules_for_whole_source(attempt, pairs)):
        return f"item=None, rename={json.dumps(rules)}"
    rules = rules_for(inside, attempt.saved, attempt.live, attempt.unexpected, attempt.given)
    return f"rename={json.dumps({**rules, **attempt.given})}" if rules else None


def _rules_for_whole_source(attempt: Attempt, pairs: Pairs) -> dict[str, str]:
    """Return rules for `item=None` that make these pairs and keep the earlier ones, or none if they would lose any."""
    wanted = attempt.with_full_names(attempt.paired) | pairs
    names = [*map(attempt.full, attempt.saved), *attempt.outside]
    rules = rules_for(wanted, names, attempt.live, names, {})
    renamer = naming.Renamer(rules)
    return rules if all(renamer(name) is not None for name in wanted) else {}


def _unused_target(attempt: Attempt, pairs: Pairs) -> str:
    """Return a sentence that says so if the source has a target network that these pairs leave out."""
    targets = _target_names(attempt.saved)
    unused = [name for name in attempt.unexpected if name in targets and attempt.full(name) not in pairs]
    return f" That takes the online network, and leaves out the target network ({unused[0]}, ...)." if unused else ""
