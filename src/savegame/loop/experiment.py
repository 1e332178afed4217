"""Refuses a start that is another experiment: one with an edited seed, or another program in the same directory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from savegame.errors import StateMismatchError
from savegame.format.manifest import RANDOM_ITEM, Manifest
from savegame.policy import spelling
from savegame.state.findings import Rules
from savegame.state.start.givens import Givens, digest_of

SEED, PROGRAM = "seed", "program"  # in `allow_new`, these let such a start go on
SEED_OF = "seed of "  # begins a key of a manifest's `environment`
GLOBAL_PATHS = {"random": f"{RANDOM_ITEM}.python", "numpy": f"{RANDOM_ITEM}.numpy", "torch": f"{RANDOM_ITEM}.torch"}


@dataclass(frozen=True)
class Program:
    """What tells the loop that found its own state from another."""

    place: str  # its file and its function
    statements: tuple[str, ...]
    variables: tuple[str, ...]

    def digests(self) -> dict[str, str]:
        """Return short digests of its statements, its variables and its place, for a manifest."""
        lists = {"statements": self.statements, "variables": self.variables, "place": [self.place]}
        return {name: " ".join(sorted({digest_of(text)[:6] for text in texts})) for name, texts in lists.items()}

    def is_another(self, then: Mapping[str, str]) -> bool:
        """Return True if the loop with these digests is another program.

        A loop may be rewritten where it is, and it may be moved. Both at once make another program.
        """
        saved, ours = self._as_sets(then), self._as_sets(self.digests())
        has_other_variables = bool(saved["variables"]) and not saved["variables"] & ours["variables"]
        return not self.is_like(then) and (saved["place"] != ours["place"] or has_other_variables)

    def is_like(self, then: Mapping[str, str]) -> bool:
        """Return True if it has half of the statements of the loop with these digests."""
        saved = self._as_sets(then)["statements"]
        return 2 * len(saved & self._as_sets(self.digests())["statements"]) >= len(saved)

    def _as_sets(self, digests: Mapping[str, str]) -> dict[str, set[str]]:
        return {name: set(digests.get(name, "").split()) for name in ("statements", "variables", "place")}


class Experiment:
    """The experiment that this start is. `seeds` are those of its generators and keys, by path."""

    def __init__(self, givens: Givens, seeds: Mapping[str, int], program: Program | None) -> None:
        self._givens, self._seeds, self._program = givens, seeds, program
        self._variables = givens.seeds()

    def record(self) -> dict[str, str]:
        """Return what a manifest has as its `givens`."""
        variables = {SEED_OF + name: str(seed) for name, seed in self._variables.items()}
        return {**self._givens.digests, **variables, **(self._program.digests() if self._program else {})}

    def check(self, head: Manifest, directory: Path, rules: Rules) -> None:
        """Raise unless this start goes on with the run that this is the newest checkpoint of."""
        if self._program and PROGRAM not in rules.allow_new and self._program.is_another(head.givens):
            problem = f"belongs to another program: this loop, in {self._program.place}, has little in common with its"
            raise _refusal(directory, problem, "If it is the same one, rewritten", PROGRAM)
        if SEED not in rules.allow_new and (edit := self._edited_seed(head, rules)):
            problem = "began with the seed {1} ({0}), and this start has {2}".format(*edit)
            raise _refusal(directory, problem, "To go on with the run and its own seed, put that back. Or", SEED)

    def _edited_seed(self, head: Manifest, rules: Rules) -> tuple[str, object, int] | None:
        """Return `(name, then, now)` for a seed that the user has edited, or None.

        A seed that the script has drawn differs too, but is nowhere to be read in what the start was given.
        """
        since = self._givens.since(head.givens)
        generators = [
            (name, head.environment[SEED_OF + name], seed)
            for name, seed in self._seeds.items()
            if head.environment.get(SEED_OF + name, seed) != seed and not _is_skipped(name, rules)
        ]
        for name, seed in self._variables.items():
            is_edited = head.givens.get(SEED_OF + name, str(seed)) != str(seed) and since.has_typed(seed)
            is_the_seed = name.rpartition(".")[2].lower() == SEED and not _is_skipped("random", rules)
            if is_edited and (generators or is_the_seed):
                return name, head.givens[SEED_OF + name], seed
        typed = ((name, then, now) for name, then, now in generators if since.has_typed(now))
        return next(typed, None) if self._givens.has_other_texts(head.givens) else None


def _is_skipped(name: str, rules: Rules) -> bool:
    return rules.skips(GLOBAL_PATHS.get(name, name))


def _refusal(directory: Path, problem: str, condition: str, name: str) -> StateMismatchError:
    option = spelling.options(method="resume", allow_new=[name])
    return StateMismatchError(
        f"{directory} {problem}. Nothing was touched.\n"
        f"For a new experiment, use another directory. {condition}, use {option}."
    )
