"""The tables of pandas."""

import numpy as np
import pandas as pd
import pytest

import savegame
from tests.state.restarts import assert_resumes_exactly, cases, each_schedule

DAYS = pd.date_range("2026-01-01", periods=3, freq="D", name="day")
MIXED = {
    "float": np.float32([0.5, np.nan, 2]),
    "text": ["walk", None, "run"],
    "nullable": pd.array([1, None, 3], "Int64"),
    "category": pd.Categorical(["b", "a", None], ["b", "a"], ordered=True),
    "objects": [[1], (2, 3), "x"],
    "moments": DAYS,
    "zoned": DAYS.tz_localize("Asia/Tokyo"),
}
TABLES = {
    "mixed": pd.DataFrame(MIXED, index=pd.Index([7, 3, 3], name="step")),
    "by day": pd.Series([1, 2, 3], DAYS, name=("a", 1)),
    "by pairs": pd.DataFrame(np.eye(2), pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["x", "y"]), ["c", "c"]),
    "by tuples": pd.Series([1.0, 2.0], pd.Index([(0, 1), (1, 1)], tupleize_cols=False)),
    "texts as objects": pd.Series(["a", "b"], dtype=object),
    "no rows": pd.DataFrame(columns=["step", "loss"]),
    "no columns": pd.DataFrame(index=range(3)),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("twin", [None, pd.Series(dtype=float), pd.DataFrame({"a": [1]})], ids=type)
def test_a_table_comes_back_equal(tmp_path, name, twin):
    for start in ("new", "resumed"):
        loop = {"table": None if twin is None else twin.copy()}
        with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
            ckpt.resume()
            if start == "new":
                loop["table"] = TABLES[name]
                ckpt.save(1)
    assert_equal = pd.testing.assert_series_equal if TABLES[name].ndim == 1 else pd.testing.assert_frame_equal
    for table in (loop["table"], savegame.Run(tmp_path).latest.load("loop")["table"]):
        assert_equal(table, TABLES[name], check_exact=True, check_index_type=True)
    assert ckpt.resumed.exact


def grows_in_place():
    history, returns = pd.DataFrame(columns=["step", "return"]), pd.Series(dtype=float)

    def step(i):
        history.loc[len(history)] = [i, np.random.random() + returns.sum()]
        returns.loc[i] = history["return"].mean()

    return {"history": history, "returns": returns}, step, lambda: history.to_numpy().tolist()


def only_a_closure_holds_it():
    values = pd.DataFrame(np.zeros((3, 2)), columns=["left", "right"])

    def update(i):
        values.loc[i % 3, "left"] += np.random.random()

    return {"code": {"agent": Agent(update)}}, update, values.to_numpy


class Agent:
    def __init__(self, update):
        self.update = update


@pytest.mark.parametrize("schedule", ["once", "twice"])
@cases([grows_in_place, only_a_closure_holds_it])
def test_a_restarted_program_ends_as_a_straight_one(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


@each_schedule
def test_a_table_that_is_replaced_at_each_step(tmp_path, schedule):
    def program():
        loop = {"rows": pd.DataFrame()}

        def step(i):
            loop["rows"] = pd.concat([loop["rows"], pd.DataFrame([{"step": i, "loss": np.random.random()}])])

        return {"loop": loop}, step, lambda: loop["rows"].to_dict("list")

    assert_resumes_exactly(program, tmp_path, schedule)


def views_of(table):
    numbers = table[["task", "return"]]
    return {
        "groups": [table.groupby("task"), table.groupby(["task", "name"], sort=False), numbers.resample("2D")],
        "windows": [
            numbers.rolling("2D"),
            numbers.ewm(span=2),
            numbers.expanding(),
            numbers.groupby("task").rolling(1),
        ],
        "rows": numbers.iloc,
        "values": [
            table.index,
            table.index[1].tz_localize("Asia/Tokyo"),
            pd.cut(table["return"].to_numpy(), 2),
            pd.NaT,
        ],
    }


def keeps_groups_and_windows():
    table = pd.DataFrame({"task": [0, 1, 0], "name": list("aab"), "return": np.zeros(3)}, DAYS)
    loop, seen = {"first": views_of(table), "cells": table.iloc}, []

    def step(i):
        loop["cells"][i % 3, 2] = np.random.random()
        if i == 1:
            loop["made"] = views_of(table.copy())
        for views in (loop["first"], loop.get("made", loop["first"])):
            seen.extend(one["return"].mean().sum() for one in (*views["groups"], *views["windows"]))
            seen.append([views["rows"][0, 1], *map(repr, views["values"])])

    return {"table": table, "loop": loop, "seen": seen}, step, lambda: seen


@pytest.mark.parametrize("schedule", ["twice", "rollback-without-restart"])
def test_groups_windows_and_indexers_go_on(tmp_path, schedule):
    assert_resumes_exactly(keeps_groups_and_windows, tmp_path, schedule)
