"""A model of a disk that promises only what POSIX does, fed with a record of the operations on the seam.

A file's bytes last once it is synced, and a name once its folder is. Until then a power cut may keep, drop or
tear each write, and keep or drop each change of a name, in any combination. Only a rename is all or nothing.
"""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

SYNCS = ("fsync", "sync_directory")
_ON_PATHS = ("create", "open_lock", "mkdir", "link", "rename", "exchange", "unlink", "rmdir", "sync_directory")
_HELPERS = ("retry", "attempt", "<lambda>", "sync_file", "write_file", "sync_directory", "sync")


@dataclass(frozen=True)
class Event:
    name: str  # of an operation, or "promise"
    paths: tuple = ()
    fd: int | None = None
    data: object = None
    site: str = ""  # the functions that asked for a sync


class Recorder:
    """A hook for the `seam` fixture."""

    def __init__(self, root):
        self.root = root
        self.events = []

    def __call__(self, name, perform, *arguments):
        result = perform(*arguments)
        site = _site() if name in SYNCS else ""
        if name == "write":
            self.events.append(Event(name, fd=arguments[0], data=bytes(arguments[1][:result])))
        elif name == "fsync":
            self.events.append(Event(name, fd=arguments[0], site=site))
        elif name in _ON_PATHS and Path(arguments[0]).is_relative_to(self.root):
            paths = tuple(Path(path).relative_to(self.root).parts for path in arguments)
            self.events.append(Event(name, paths, result if name == "create" else None, site=site))
        return result

    def promise(self, **facts):
        """From here on these must hold, whatever a power cut does."""
        self.events.append(Event("promise", data=facts))


def _site():
    frame, names = sys._getframe(), []
    while frame := frame.f_back:
        if (
            frame.f_globals["__name__"].startswith(("savegame.store.", "savegame.single"))
            and frame.f_code.co_name not in _HELPERS
        ):
            names.append(frame.f_code.co_name)
    return "<".join(names[:2])


@dataclass(eq=False)
class _File:
    now: bytes = b""
    lasting: bytes = b""


@dataclass(eq=False)
class _Folder:
    now: dict = field(default_factory=dict)
    lasting: dict = field(default_factory=dict)


def _apply(change, entries_of):
    for folder, name, node, present in change:
        entries = entries_of(folder)
        if present:
            entries[name] = node
        elif entries.get(name) is node:
            del entries[name]


class Disk:
    def __init__(self):
        self.root = _Folder()
        self.promised = {}
        self._open = {}
        self._pending = []  # changes of names that are not synced; each is a list of (folder, name, node, present)

    def _find(self, parts):
        node = self.root
        for part in parts:
            node = node.now[part]
        return node

    def _entry(self, parts, node, present=True):
        return self._find(parts[:-1]), parts[-1], node, present

    def _change(self, *change):
        _apply(change, lambda folder: folder.now)
        self._pending.append(change)

    def play(self, event):
        name, (first, second, *_) = event.name, (*event.paths, None, None)
        if name == "promise":
            self.promised = {**self.promised, **event.data}
        elif name == "write":
            self._open[event.fd].now += event.data
        elif name == "fsync":
            self._open[event.fd].lasting = self._open[event.fd].now
        elif name == "sync_directory":
            folder = self._find(first)
            for change in [change for change in self._pending if any(step[0] is folder for step in change)]:
                _apply(change, lambda folder: folder.lasting)
                self._pending.remove(change)
        elif name == "create":
            self._open[event.fd] = _File()
            self._change(self._entry(first, self._open[event.fd]))
        elif name == "open_lock":
            if first[-1] not in self._find(first[:-1]).now:
                self._change(self._entry(first, _File()))
        elif name == "mkdir":
            self._change(self._entry(first, _Folder()))
        elif name == "link":
            self._change(self._entry(second, self._find(first)))
        elif name == "rename":
            self._change(self._entry(first, self._find(first), False), self._entry(second, self._find(first)))
        elif name == "exchange":
            self._change(self._entry(first, self._find(second)), self._entry(second, self._find(first)))
        else:
            self._change(self._entry(first, self._find(first), False))

    def outcomes(self, rng):
        """What a power cut now may leave, as {path: bytes, or None for a folder}."""
        pending = self._pending

        def torn(file):
            cut = rng.randint(len(file.lasting), len(file.now))
            return rng.choice([file.now[:cut], file.now[:cut].ljust(len(file.now), b"\0"), file.lasting, file.now])

        yield self._image([], lambda file: file.lasting)
        yield self._image(pending, lambda file: file.now)
        yield self._image(pending, lambda file: file.lasting)
        yield self._image(pending, torn)
        for change in pending:
            if len(change) > 1:  # a rename, lost while all else is kept, and the reverse
                yield self._image([other for other in pending if other is not change], lambda file: file.now)
                yield self._image([change], lambda file: file.lasting)
        for _ in range(2):
            yield self._image([change for change in pending if rng.random() < 0.5], torn)

    def _image(self, kept, contents):
        changed, image = {}, {}
        for change in kept:
            _apply(change, lambda one: changed[one] if one in changed else changed.setdefault(one, {**one.lasting}))

        def walk(folder, prefix):
            for name, node in changed.get(folder, folder.lasting).items():
                image[prefix + name] = contents(node) if isinstance(node, _File) else None
                if isinstance(node, _Folder):
                    walk(node, f"{prefix}{name}/")

        walk(self.root, "")
        return image


def write_out(image, root):
    os.mkdir(root)
    for path, data in image.items():
        os.mkdir(f"{root}/{path}") if data is None else Path(root, path).write_bytes(data)
