"""The outputs that a loop may read back: the tasks of rich's progress bars, and the pixels of pygame's surfaces.

A *switch* reads and writes one setting, and is saved once that has changed (`switches.py`).
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from savegame.state.census.switches import Switch

_FIELDS = ("description", "total", "completed", "visible", "finished_time")


def switches_of(objects: list[Any]) -> Iterator[tuple[int, Switch]]:
    """Yield a switch for each such output among these, after its position."""
    for module, name, get, put, words in _OUTPUTS:
        cls = getattr(sys.modules.get(module), name, None)
        for at, one in enumerate(objects) if cls else ():
            if issubclass(type(one), cls):  # type: ignore[arg-type]
                yield at, Switch(partial(get, one), partial(put, one), words)


def _tasks_of(progress: Any) -> tuple[int, dict[int, dict[str, Any]]]:
    """Return the number of the next task, and the tasks by theirs. A field is kept as a number or a text."""
    tasks = {}
    for task in progress.tasks:
        fields = {name: _shown(value) for name, value in task.fields.items()}
        tasks[task.id] = {name: getattr(task, name) for name in _FIELDS} | {"fields": fields, "started": task.started}
    return progress._task_index, tasks


def _shown(value: Any) -> Any:
    if type(value) in (str, int, float, bool, type(None)):
        return value
    return value.item() if getattr(value, "shape", None) == () else str(value)


def _put_tasks(progress: Any, saved: tuple[int, dict[int, dict[str, Any]]]) -> None:
    """Put them back. Their clocks start anew."""
    following, tasks = saved
    for number in set(progress.task_ids) - tasks.keys():
        progress.remove_task(number)
    for number, fields in tasks.items():
        if number not in progress.task_ids:
            progress._task_index = number
            progress.add_task(fields["description"], start=False, total=fields["total"], **fields["fields"])
        if fields["started"]:
            progress.start_task(number)
    for task in progress.tasks:
        vars(task).update({name: tasks[task.id][name] for name in (*_FIELDS, "fields")})
    progress._task_index = following


def _pixels_of(surface: Any) -> bytes:
    return bytes(surface.get_buffer().raw)


def _put_pixels(surface: Any, pixels: bytes) -> None:
    if len(pixels) == surface.get_buffer().length:  # or else the script has another size now
        surface.get_buffer().write(pixels)


_OUTPUTS: tuple[tuple[str, str, Any, Any, tuple[str, ...]], ...] = (
    ("rich.progress", "Progress", _tasks_of, _put_tasks, ()),
    ("pygame", "Surface", _pixels_of, _put_pixels, ("surfarray", "get_at", "get_buffer", "get_view", "image", "mask")),
)
