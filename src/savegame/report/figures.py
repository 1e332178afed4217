"""The plots, as the plain data that plotly.js takes."""

from __future__ import annotations

import colorsys
import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from savegame.policy.quantities import format_size
from savegame.report.drift import Drift, spread
from savegame.report.facts import RunFacts, SaveRecord
from savegame.report.groups import Band
from savegame.store.logs import Curve

Figure = dict[str, Any]

BLUE, TEAL, GOLD, RED, GREY = "#3b6fe0", "#12a594", "#f0a017", "#e5484d", "#8a93a3"
_PALETTE = (BLUE, TEAL, GOLD, "#8e4ec6", RED, "#46a758", "#d6409f", "#00a2c7")
_GROUP_PALETTE = (*_PALETTE, "#a1785a", "#7c8694")
_GRID = "rgba(138,147,163,0.18)"
MOST_POINTS = 400
MOST_LAYERS = 60
_MOST_MARKS = 300


def _label(name: str, most: int = 200) -> str:
    """Shorten a name and escape it, since plotly.js reads tags and links in its labels."""
    return html.escape(name if len(name) <= most else f"…{name[1 - most :]}", quote=False)


def _numbers(values: Iterable[float | None]) -> list[float | None]:
    """Round values for a smaller page. What is not finite becomes None, which plotly.js draws as a gap."""
    return [float(f"{value:.7g}") if value is not None and math.isfinite(value) else None for value in values]


def _figure(traces: list[Figure], x: Figure | None = None, y: Figure | None = None, **layout: Any) -> Figure:
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True}
    return {
        "data": traces,
        "layout": {
            "margin": {"l": 40, "r": 8, "t": 8, "b": 24},
            "font": {"family": "system-ui, sans-serif", "size": 11, "color": GREY},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "xaxis": {
                **axis,
                "showgrid": False,
                "linecolor": _GRID,
                "showline": True,
                "hoverformat": ",d",
                **(x or {}),
            },
            "yaxis": {**axis, **(y or {})},
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
            "hovermode": "closest",
            **layout,
        },
    }


def _line(name: str, x: Sequence[Any], y: Iterable[float | None], color: str, **more: Any) -> Figure:
    return {
        "type": "scatter",
        "name": _label(name, 32),
        "x": list(x),
        "y": _numbers(y),
        "mode": "lines+markers" if len(x) <= 60 else "lines",
        "line": {"color": color, "width": 1.8},
        "marker": {"size": 4},
        **more,
    }


def _marked_figure(traces: list[Figure], facts: RunFacts, y: Figure | None = None, **layout: Any) -> Figure:
    """Return a figure with restarts as dashed lines, and the checkpoints that are kept as notches on the x axis."""
    kept, restarts = spread(facts.kept, _MOST_MARKS), spread(sorted(set(facts.restarts)), _MOST_MARKS)
    notches = {
        "name": "checkpoint",
        "x": [save.step for save in kept],
        "y": [0] * len(kept),
        "mode": "markers",
        "marker": {"symbol": "triangle-up", "size": 8, "color": GREY},
        "cliponaxis": False,
        "hovertemplate": "checkpoint at step %{x:,d}<extra></extra>",
    }
    lines = {
        "name": "restart",
        "x": [x for step in restarts for x in (step, step, None)],
        "y": [0, 1, None] * len(restarts),
        "mode": "lines",
        "line": {"color": RED, "width": 1, "dash": "dash"},
        "hovertemplate": "restart from step %{x:,d}<extra></extra>",
    }
    marks = [{"type": "scatter", "yaxis": "y2", **trace} for trace in (notches, lines) if trace["x"]]
    overlay = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    return _figure([*traces, *marks], y=y, yaxis2=overlay, **layout)


def score(facts: RunFacts) -> Figure | None:
    """Plot each save's score, and mark the kept, the abandoned and the best. Return None if none has a score."""
    scored = [save for save in facts.saves if save.score is not None]
    if not scored:
        return None

    def points(name: str, saves: list[SaveRecord], **marker: Any) -> list[Figure]:
        x, y = [save.step for save in saves], [save.score for save in saves]
        return [_line(name, x, y, BLUE, mode="markers", marker=marker)] if saves else []

    line = [save for save in scored if not save.abandoned]
    traces = [
        _line("score", [save.step for save in line], [save.score for save in line], BLUE),
        *points("rolled back", [save for save in scored if save.abandoned], color=GREY, symbol="x-thin-open", size=7),
        *points("kept", [save for save in scored if save.path], color=BLUE, size=8),
        *points("best", [facts.best] if facts.best else [], color=GOLD, symbol="star", size=15),
    ]
    return _marked_figure(traces, facts, showlegend=True)


def metric(name: str, curve: Curve, facts: RunFacts) -> Figure:
    """Plot a logged metric.

    A long series becomes means over stretches, in a band from the lowest value to the highest, so that spikes stay.
    """
    steps, values = curve.steps, np.where(np.isfinite(curve.values), curve.values, np.nan)
    color = TEAL if name.startswith("eval/") else BLUE
    hover = {"hovertemplate": "%{y:.5~g} at step %{x:,d}<extra></extra>"}
    broken = spread(steps[np.isnan(values)].tolist(), _MOST_MARKS)
    if len(steps) <= MOST_POINTS:
        traces = [_line("value", steps.tolist(), values, color, **hover)]
    else:
        edges = np.linspace(0, len(steps), min(MOST_POINTS // 2, len(steps) // 4) + 1).astype(int)
        starts, x = edges[:-1], steps[edges[1:] - 1].tolist()
        with np.errstate(all="ignore"):
            mean = np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(1 - np.isnan(values), starts)
        band = {"mode": "lines", "line": {"width": 0}, "hoverinfo": "skip", "connectgaps": True}
        shade = _shade(color, 0.2)
        traces = [
            _line("lowest", x, np.fmin.reduceat(values, starts), color, **band),
            _line("highest", x, np.fmax.reduceat(values, starts), color, **band, fill="tonexty", fillcolor=shade),
            _line("mean", x, mean, color, **hover),
        ]
    if broken:
        marker = {"symbol": "x", "size": 7, "color": RED}
        options = {"mode": "markers", "marker": marker, "yaxis": "y2", "hovertemplate": "not finite<extra></extra>"}
        traces.append(_line("not finite", broken, [0.96] * len(broken), RED, **options))
    return _marked_figure(traces, facts, showlegend=False)


def _shade(color: str, opacity: float) -> str:
    return "rgba({},{},{},{})".format(*bytes.fromhex(color[1:]), opacity)


def color_of(group: int) -> str:
    if group < len(_GROUP_PALETTE):
        return _GROUP_PALETTE[group]
    hue = group * 0.381966 % 1  # the golden angle keeps neighbours apart
    return "#" + bytes(round(255 * part) for part in colorsys.hls_to_rgb(hue, 0.55, 0.55)).hex()


def group_traces(group: int, label: str, band: Band, runs: int) -> list[Figure]:
    """Return the traces for one group of a sweep: its mean, in a band from its lowest run to its highest.

    The mean is dotted where some of the `runs` have no value, since it jumps when one drops out.
    """
    color, x = color_of(group), [round(step) for step in band.steps]
    whole, some = band.runs == runs, band.runs > 0
    traces = []
    if runs > 1:
        edge = {"mode": "lines", "line": {"width": 0}, "hoverinfo": "skip", "connectgaps": True}
        traces += [
            _line("lowest", x, band.lowest, color, **edge),
            _line("highest", x, band.highest, color, **edge, fill="tonexty", fillcolor=_shade(color, 0.13)),
        ]
    hover = {
        # The label is the user's text, and so must not be a part of the template.
        "hovertext": f"{group + 1}: {_label(label, 120)}",
        "hovertemplate": "%{fullData.hovertext}<br>%{y:.5~g} at step %{x:,d}, over %{customdata} runs<extra></extra>",
        "customdata": band.runs.tolist(),
    }
    if (partial := some & ~whole).any():
        joined = np.convolve(partial, [1, 1, 1])[1:-1] > 0  # with the points beside it
        dotted = {"color": color, "width": 1.5, "dash": "dot"}
        traces.append(_line("mean of some", x, np.where(joined, band.mean, np.nan), color, **hover, line=dotted))
    traces.append(_line("mean", x, np.where(whole, band.mean, np.nan), color, **hover))
    return [{**trace, "meta": group} for trace in traces]


def of_groups(traces: list[Figure]) -> Figure:
    return _figure(traces, showlegend=False)


def _moved_most(ratios: np.ndarray, most: int) -> list[int]:
    """Return the rows of the layers that moved most, in the model's order."""
    return sorted(np.argsort(-np.nan_to_num(ratios).max(axis=1), kind="stable")[:most].tolist())


def drift_map(drift: Drift) -> Figure:
    """Plot how far each layer moved from each checkpoint to the next, as a heat map."""
    rows = _moved_most(drift.since_previous, MOST_LAYERS)
    places = list(range(len(rows)))
    heat = {
        "type": "heatmap",
        "x": [f"{save.step:,}" for save in drift.saves[1:]],
        "y": places,
        "z": [_numbers(drift.since_previous[row, 1:]) for row in rows],
        "text": [[_label(drift.layers[row])] * (len(drift.saves) - 1) for row in rows],
        "zmin": 0,
        "xgap": 2,
        "ygap": 2,
        "colorscale": [[0, "#e9effc"], [0.35, "#7fa3f0"], [0.7, BLUE], [1, "#1b2f6e"]],
        "colorbar": {"thickness": 8, "outlinewidth": 0, "tickformat": ".3~p"},
        "hovertemplate": "%{text}<br>moved %{z:.3~p} up to step %{x}<extra></extra>",
    }
    labels = [_label(drift.layers[row], 36) for row in rows]
    y = {"tickvals": places, "ticktext": labels, "autorange": "reversed", "showgrid": False}
    return _figure(
        [heat], {"type": "category", "showline": False, "nticks": 8}, y, height=max(230, 15 * len(rows) + 40)
    )


def drift_lines(drift: Drift) -> Figure:
    """Plot how far the layers that moved most have come since the first checkpoint."""
    steps = [save.step for save in drift.saves]
    rows = zip(_moved_most(drift.since_first, len(_PALETTE)), _PALETTE, strict=False)
    traces = [_line(drift.layers[row], steps, drift.since_first[row], color) for row, color in rows]
    legend = {"x": 1.01, "y": 0.5, "font": {"size": 10}}
    return _figure(traces, y={"tickformat": ".3~p", "rangemode": "tozero"}, legend=legend, showlegend=True)


def save_time(facts: RunFacts) -> Figure:
    """Plot how long each save stalled training, and how long its write took."""
    saves = sorted(facts.saves, key=lambda save: save.step)
    steps = [save.step for save in saves]
    traces = [
        _line("stall", steps, [save.stall_seconds and save.stall_seconds * 1e3 for save in saves], GOLD),
        _line("background write", steps, [save.write_seconds and save.write_seconds * 1e3 for save in saves], BLUE),
    ]
    return _figure(traces, y={"ticksuffix": " ms", "rangemode": "tozero", "hoverformat": ",.3~r"})


def save_bytes(facts: RunFacts) -> Figure:
    """Plot each checkpoint's size, and how much of it had to be written."""
    saves = sorted(facts.saves, key=lambda save: save.step)
    steps = [save.step for save in saves]
    traces = [
        _line("whole checkpoint", steps, [save.bytes_total for save in saves], GREY),
        _line("written", steps, [save.bytes_written for save in saves], TEAL),
    ]
    return _figure(traces, y={"tickformat": ".3~s", "ticksuffix": "B", "rangemode": "tozero"})


def disk(facts: RunFacts) -> Figure:
    """Plot the own and the shared bytes of each kept checkpoint, and their running total."""
    kept = facts.kept

    def bars(name: str, sizes: list[int], color: str) -> Figure:
        return {
            "type": "bar",
            "name": name,
            "y": sizes,
            "marker": {"color": color},
            "hovertext": [f"step {save.step:,}: {format_size(size)}" for save, size in zip(kept, sizes, strict=True)],
            "hoverinfo": "text+name",
        }

    traces = [
        bars("own", [save.own_bytes for save in kept], BLUE),
        bars("shared", [save.shared_bytes for save in kept], "rgba(138,147,163,0.4)"),
        _line("running total", range(len(kept)), [save.running_bytes for save in kept], TEAL, hoverinfo="y+name"),
    ]
    places = spread(range(len(kept)), 5)
    x = {"tickvals": places, "ticktext": [f"{kept[place].step:,}" for place in places]}
    return _figure(traces, x, {"tickformat": ".3~s", "ticksuffix": "B"}, barmode="stack", bargap=0.35)
