"""Finds the remedy for a refused resume. Planning a restore touches nothing, so each is tried before it is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from savegame.errors import SavegameError
from savegame.format.manifest import Item
from savegame.format.paths import matches
from savegame.format.specs import FileSpec
from savegame.policy import spelling
from savegame.saved.source import Source
from savegame.state.findings import Findings, Rules
from savegame.state.restoring.mismatch import findings_of
from savegame.state.restoring.narrowing import Narrowing, outermost
from savegame.store import reader

_MOST_ROUNDS = 12  # of widening a skip that did not do


@dataclass(frozen=True)
class Refused:
    """A checkpoint that could not be restored, and the resume that asked for it."""

    folder: reader.Folder
    items: Mapping[str, Item]
    rules: Rules
    rehearse: Callable[[reader.Folder, Rules], None]  # plans the restore again, and raises if that is refused
    whole: Collection[str]  # the items that are skipped whole or not at all
    method: str | None  # that takes the options, if they are not given with all the others

    def spell(self, skip: list[str], new: Iterable[str] = ()) -> str:
        """Spell all that the next start needs, with what this one was given."""
        lists = {"skip": outermost([*self.rules.skip, *skip]), "allow_new": outermost([*self.rules.allow_new, *new])}
        return spelling.options(method=self.method, **{name: paths for name, paths in lists.items() if paths})


def for_misfit(refused: Refused, findings: Findings) -> str | None:
    """Return the sentence that says how to go on with what fits."""
    search = _RemedySearch(refused, refused.folder)
    skip, new = list[str](), list[str]()
    found: Findings | None = findings
    for _ in range(_MOST_ROUNDS):
        if found is None:
            break
        skip, new = search.extended(skip, new, found)
        found = findings_of(search.attempt(skip, new))
    if found is not None:
        return None
    skip = search.without_idle_variables(skip, new)
    new = [path for path in new if not _is_named(path, skip)]
    if not skip:
        return f"Use {refused.spell(skip, new)} for what was added since."
    return f"Use {refused.spell(skip, new)} for one start, to keep those live values and restore the rest."


def for_damage(refused: Refused, damaged: Mapping[str, Iterable[str]]) -> str | None:
    """Return the sentence that says how to go on without some files. `damaged` has the names of the arrays in each."""
    search = _RemedySearch(refused, _Without(refused.folder, damaged))
    arrays = (name for names in damaged.values() for name in names if not refused.rules.skips(name))
    skip = search.narrowing.least(arrays, are_damaged=True)
    if search.attempt(skip) is not None:  # others hold those arrays too
        if search.attempt(everything := list(refused.items)) is not None:
            return None
        skip = search.needed(everything, skip)
    if not (skip := search.without_idle_variables(skip)):
        return None
    lost = f"The item {skip[0]!r}" if len(skip) == 1 and skip[0] in refused.items else "Some of the state"
    return f"{lost} is lost. {refused.spell(skip)} restores the rest and keeps its live value. Give it for one start."


def damaged_files(folder: reader.Folder, every_ranks: Iterable[Mapping[str, Item]]) -> dict[str, list[str]]:
    """Read a whole checkpoint, and return the names of the arrays in each file that is damaged."""
    found = {}
    for item in (item for items in every_ranks for item in items.values()):
        for number, file in enumerate(item.files):
            try:
                reader.verify_stored(folder, file)
            except SavegameError:
                found[file.path] = list(_arrays_in(item, number))
    return {path: names for path, names in found.items() if names}


def _arrays_in(item: Item, file: int) -> Iterator[str]:
    """Yield the names of the arrays that have bytes in this file of the item."""
    return (spec.name for spec in item.arrays if any(file in (piece.parts or [piece.file]) for piece in spec.pieces))


def _is_named(path: str, patterns: Iterable[str]) -> bool:
    return any(matches(path, pattern) for pattern in patterns)


class _RemedySearch:
    """The search for the least that a refused resume has to skip."""

    def __init__(self, refused: Refused, folder: reader.Folder) -> None:
        self._refused, self._folder = refused, folder
        source = Source(folder, refused.items)
        source.open([name for name in refused.items if _can_open(source, name)])
        self.narrowing = Narrowing(source, refused.whole)

    def attempt(self, skip: Iterable[str], new: Iterable[str] = ()) -> SavegameError | None:
        """Return what a resume with these further options would raise before it reads its arrays."""
        rules = self._refused.rules
        try:
            self._refused.rehearse(
                self._folder, replace(rules, skip=(*rules.skip, *skip), allow_new=(*rules.allow_new, *new))
            )
        except SavegameError as error:
            return error.with_traceback(None)  # its frames hold the live objects
        return None

    def extended(self, skip: list[str], new: list[str], found: Findings) -> tuple[list[str], list[str]]:
        """Add the problems that are left. One that was skipped already takes its holder with it."""
        paths = dict.fromkeys(path for path, _ in found.problems)
        unsaved = set(found.unsaved)
        added = [path for path in paths if path in unsaved and not _is_named(path, new)]
        lost = list(skip)
        for path in (path for path in paths if path not in added):
            tried = next((earlier for earlier in skip if matches(path, earlier)), None)
            lost.append(path if tried is None else self.narrowing.parent(tried) or tried)
        return self.narrowing.least(lost), [*new, *added]

    def needed(self, paths: list[str], others: list[str], new: Iterable[str] = ()) -> list[str]:
        """Return `others`, and those of `paths` that a resume cannot do without. It works with all of both."""
        for path in list(paths):
            rest = [other for other in paths if other != path]
            paths = rest if self.attempt([*others, *rest], new) is None else paths
        return outermost([*others, *paths])

    def without_idle_variables(self, skip: list[str], new: Iterable[str] = ()) -> list[str]:
        """Return `skip` with only the variables that stand in the way, where it has all of a loop's."""
        for path in filter(self.narrowing.has_variables, list(skip)):
            others, variables = [other for other in skip if other != path], self.narrowing.children(path)
            if self.attempt([*others, *variables], new) is None and self.attempt(others, new) is not None:
                skip = self.needed(variables, others, new)
        return skip


def _can_open(source: Source, item: str) -> bool:
    with suppress(SavegameError):
        source.open([item])
        return True
    return False


class _Without:
    """A checkpoint's folder in which the damaged files show at once, when a plan asks for their sizes."""

    def __init__(self, folder: reader.Folder, damaged: Collection[str]) -> None:
        self._folder, self._damaged = folder, damaged

    def size(self, file: FileSpec) -> int:
        return -1 if file.path in self._damaged else self._folder.size(file)

    def open(self, file: FileSpec) -> Any:
        return self._folder.open(file)

    def exists(self) -> bool:
        return self._folder.exists()
