"""What the loop does to the figures of matplotlib.

The data, texts and limits of the artists that the set-up made are restored. An artist that the loop has added is not,
so its figure *lacks* it after a restart. That is a gap at once if the loop has never cleared its place. Otherwise the
loop may draw it all again, and it is a gap only if the figure is rendered before that. The same goes for a figure that
the loop has made with pyplot and left open. One that it has made without pyplot is not seen.

A *lens* shows what an object holds (`lenses.py`).
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from savegame.format.manifest import Gap
from savegame.state.census.lenses import Lens, NotRestoredError
from savegame.state.kinds.base import MISSING
from savegame.state.objects.lineage import is_a, lineage, short_name

log = logging.getLogger("savegame")

LABEL = "matplotlib.figures"

_LACKS = (
    "lack what the loop had drawn before the restart, so a picture of them differs. Keep the points in a list, and "
    "plot that after the loop, or clear the axes before each plot"
)
_ADDED, _REDRAWN = "added", "drawn"
_OF_ANY = ("visible", "alpha", "zorder", "label")
_PROPERTIES = {  # by class: those that have a getter and a setter
    "Line2D": ("xdata", "ydata", "color", "linewidth", "linestyle", "marker", "markersize"),
    "AxesImage": ("array", "clim", "extent"),
    "Collection": ("offsets", "array", "clim"),
    "PathCollection": ("sizes",),
    "LineCollection": ("segments",),
    "Patch": ("facecolor", "edgecolor"),
    "Rectangle": ("xy", "width", "height", "angle"),
    "Ellipse": ("center", "width", "height", "angle"),
    "Polygon": ("xy",),
    "Text": ("text", "color", "fontsize"),
    "_AxesBase": ("xscale", "yscale", "autoscalex_on", "autoscaley_on", "xlabel", "ylabel", "title", "facecolor"),
    "Figure": ("size_inches", "facecolor"),
}
_LISTS = ("artists", "lines", "patches", "texts", "images", "legends", "subfigs")  # of a figure

Property = tuple[Callable[[], Any], Callable[[Any], object]]  # its getter and its setter


class _Contents:
    """What a figure or a pair of axes has in it at one moment. Clearing gives either a new list of children."""

    def __init__(self, owner: Any) -> None:
        self.owner, self._list, self.children = owner, _list_of(owner), _children_of(owner)

    def is_cleared(self) -> bool:
        return _list_of(self.owner) is not self._list

    def change(self) -> str | None:
        if self.is_cleared():
            return _REDRAWN
        return None if list(map(id, _children_of(self.owner))) == list(map(id, self.children)) else _ADDED


def _is_figure(artist: Any) -> bool:
    return is_a(artist, "matplotlib.Figure")


def _list_of(owner: Any) -> Any:
    return owner.artists if _is_figure(owner) else owner._children


def _children_of(owner: Any) -> list[Any]:
    if _is_figure(owner):
        return [*owner.axes, *(one for name in _LISTS for one in getattr(owner, name))]
    return list(owner._children)


def _properties_of(artist: Any) -> Iterator[tuple[str, Property]]:
    classes = lineage(type(artist))
    names = (name for cls, some in _PROPERTIES.items() if f"matplotlib.{cls}" in classes for name in some)
    for name in (*_OF_ANY, *names):
        yield name, (getattr(artist, f"get_{name}"), getattr(artist, f"set_{name}"))
    if "matplotlib.Text" in classes:
        yield "position", (artist.get_position, artist.set_position)
    if "mpl_toolkits.Line3D" in classes:
        yield "data_3d", (artist.get_data_3d, artist.set_data_3d)
    if short_name(type(artist)) == "matplotlib.PathCollection" and artist.get_array() is None:  # which would colour it
        yield "facecolor", (artist.get_facecolor, artist.set_facecolor)
    if "matplotlib._AxesBase" in classes:
        yield "limits", (functools.partial(_limits, artist), functools.partial(_put_limits, artist))


def _limits(axes: Any) -> tuple[Any, ...]:
    """Return those of the view and of the data. The public getters would scale the view too early."""
    return axes._viewLim.get_points(), axes.dataLim.get_points(), list(axes._stale_viewlims.items())


def _put_limits(axes: Any, limits: tuple[Any, ...]) -> None:
    axes._viewLim.set_points(np.array(limits[0]))
    axes.dataLim.set_points(np.array(limits[1]))
    axes._stale_viewlims.update(limits[2])


def _trim_of(axes: Any) -> dict[str, Any]:
    """Return what tells whether the legend, the grid, the ticks or the frame have changed. They are not restored."""
    trim = {"legend": axes.get_legend(), "frame": (axes.axison, *(one.get_visible() for one in axes.spines.values()))}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        trim[f"{name}ticks"] = axis.get_major_locator(), axis.get_major_formatter()
        trim[f"{name}grid"] = repr((axis._major_tick_kw, axis._minor_tick_kw))
    return trim


def _is_same(first: Any, now: Any) -> bool:
    if type(first) is not type(now):
        return False
    if isinstance(now, list | tuple):
        return len(first) == len(now) and all(map(_is_same, first, now))
    if isinstance(now, np.ndarray):
        return (first.shape, first.tobytes()) == (now.shape, now.tobytes())
    return first is now or repr(first) == repr(now)


class _Watched:
    """A figure of the start."""

    def __init__(self, figure: Any) -> None:
        self.figure, self.was_open = figure, figure in _open_figures()
        self.contents = {"": _Contents(figure)} | {f".{at}": _Contents(one) for at, one in enumerate(figure.axes)}
        self.lacking: set[str] = set()
        self.trim = {place: _trim_of(one.owner) for place, one in self.contents.items() if place}
        self.properties: dict[str, dict[str, Property]] = {place: {} for place in self.contents}
        for place, contents in self.contents.items():
            children = {f"{place}.{at}": one for at, one in enumerate(contents.children) if one not in figure.axes}
            for path, artist in ({place: contents.owner} | children).items():
                self.properties[place] |= {f"{path}:{name}": pair for name, pair in _properties_of(artist)}
        pairs = (pair for some in self.properties.values() for pair in some.items())
        self.first = {path: copy.deepcopy(get()) for path, (get, _) in pairs}

    def changes(self) -> Iterator[tuple[str, Any]]:
        if self.was_open and self.figure not in _open_figures():
            yield ":open", False
        yield from ((path, _REDRAWN) for path in sorted({*self._retrimmed(), *self.lacking}) if ":" in path)
        for place, contents in self.contents.items():
            if change := contents.change() or (_REDRAWN if place in self.lacking else None):
                yield place, change
            if change == _REDRAWN and not place:
                return
            for path, (get, _) in () if change == _REDRAWN else self.properties[place].items():
                if not _is_same(self.first[path], now := get()):
                    yield path, now

    def _retrimmed(self) -> Iterator[str]:
        for place, first in self.trim.items():
            now = first if self.contents[place].is_cleared() else _trim_of(self.contents[place].owner)
            yield from (f"{place}:{name}" for name in first if first[name] != now[name])

    def lacks(self) -> bool:
        """Return True unless the loop has drawn anew all that it lacked."""
        self.lacking.difference_update(self._retrimmed())
        cleared = {place for place, contents in self.contents.items() if contents.is_cleared()}
        return "" not in cleared and any(path.partition(":")[0] not in cleared for path in self.lacking)


class Figures:
    """The figures of the start that are open, or that are among `objects`, and those that the loop leaves open.

    A slot begins with the position of a figure of the start, as in "0.1.2:ydata", or with "made.".
    """

    def __init__(self, objects: Iterable[Any]) -> None:
        self._watched = list(map(_Watched, dict.fromkeys((*_open_figures(), *_figures_of(objects)))))
        self._awaited: dict[str, bool] = {}  # the slots of those that the loop had made, and has yet to make again
        self._on_gap: Callable[[Gap], object] = lambda gap: None
        self._variables, self._is_told = 0, False

    def prepare(self, on_gap: Callable[[Gap], object], variables: int) -> None:
        """Prepare for a restore. So many `variables` of the checkpoint held artists that the loop had made."""
        self._on_gap, self._variables = on_gap, variables

    def changes(self) -> dict[str, Any]:
        found = {f"{at}{path}": now for at, one in enumerate(self._watched) for path, now in one.changes()}
        made = (one for one in _open_figures() if all(one is not watched.figure for watched in self._watched))
        return found | self._awaited | dict.fromkeys(map(_slot_of, made), True)

    def put(self, slot: str, value: Any) -> None:
        number = slot.partition(":")[0].partition(".")[0]
        if not number.isdigit():
            if value is not MISSING and slot not in map(_slot_of, _open_figures()):
                self._awaited[slot] = True
                _listen(self)
        elif int(number) < len(self._watched):
            self._put_into(self._watched[int(number)], slot.removeprefix(number), value)

    def _put_into(self, watched: _Watched, path: str, value: Any) -> None:
        if path in watched.first:
            put = next(some[path][1] for some in watched.properties.values() if path in some)
            put(watched.first[path] if value is MISSING else value)
        elif path == ":open" and value is False:
            sys.modules["matplotlib.pyplot"].close(watched.figure)
        elif type(value) is str and value == _REDRAWN and path.partition(":")[0] in watched.contents:
            watched.lacking.add(path)
            self._tell_if_rendered(watched.figure, watched.lacks)
        elif path in watched.contents and value == _ADDED:
            watched.lacking.add(path)
            if not self._is_told:
                self._is_told = True
                raise NotRestoredError(_LACKS, LABEL)

    def take(self, figure: Any, *, is_named: bool, is_current: bool) -> None:
        """Take a figure that the loop has just made for one that it had made, unless it wanted another."""
        may_be_any = is_current or (not is_named and len(self._awaited) <= self._variables)
        if not self._awaited.pop(next(iter(self._awaited), "") if may_be_any else _slot_of(figure) * is_named, False):
            return
        whole, axes = _Contents(figure), dict[Any, _Contents]()

        def note_axes(figure: Any) -> None:
            axes.update({one: _Contents(one) for one in figure.axes if one not in axes})

        def lacks() -> bool:
            return not (whole.is_cleared() or (axes and all(one.is_cleared() for one in axes.values())))

        figure.add_axobserver(note_axes)
        self._tell_if_rendered(figure, lacks)

    def _tell_if_rendered(self, figure: Any, lacks: Callable[[], bool]) -> None:
        def check(event: Any) -> None:
            is_on_screen = event.canvas.required_interactive_framework and not event.canvas.is_saving()
            if not self._is_told and not is_on_screen and lacks():
                self._is_told = True
                log.warning("The resume was inexact: %s.", gap := Gap(LABEL, _LACKS))
                self._on_gap(gap)

        figure.canvas.mpl_connect("draw_event", check)


def _listen(figures: Figures) -> None:
    """Tell these, in place of any earlier ones, of each figure that pyplot makes."""
    if not importlib.util.find_spec("matplotlib"):
        return
    pyplot: Any = importlib.import_module("matplotlib.pyplot")
    plain = getattr(pyplot.figure, "plain", pyplot.figure)

    @functools.wraps(plain)
    def figure(num: Any = None, *arguments: Any, **options: Any) -> Any:
        earlier, made = _open_figures(), plain(num, *arguments, **options)
        if made not in earlier and not options.get("clear"):
            figures.take(made, is_named=num is not None, is_current=sys._getframe(1).f_code.co_name == "gcf")
        return made

    vars(figure)["plain"], pyplot.figure = plain, figure


def _slot_of(figure: Any) -> str:
    return f"made.{figure.get_label() or figure.number}"


def _open_figures() -> list[Any]:
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    managers = list(helpers.Gcf.figs.values()) if helpers else []
    return [manager.canvas.figure for manager in sorted(managers, key=lambda manager: manager.num)]


def _figures_of(objects: Iterable[Any]) -> Iterator[Any]:
    artist = getattr(sys.modules.get("matplotlib.artist"), "Artist", None)
    for one in objects if artist else ():
        if issubclass(type(one), artist) and _is_figure(figure := one.figure):  # type: ignore[arg-type]
            yield figure


LENS = Lens(functools.partial(map, Figures.changes), Figures.put)
