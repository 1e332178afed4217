"""Ways to spoil a checkpoint, each with a pattern for the error that it must get.

A change is called with the checkpoint's folder and its parsed manifest, and edits that. It may instead return the
manifest's text, or False if it has written the file itself.
"""

import json
import os

import numpy as np
import zstandard

from savegame.format import limits
from tests.durability.forgery import forge, forge_file
from tests.durability.graphs import leaves, parents, stored_graph
from tests.durability.workload import PART_BYTES


def item(**fields):
    return lambda folder, raw: raw["items"]["a"].update(fields)


def graph(*tables, **columns):
    return item(graph={**stored_graph(*tables), **columns}, origins={})


def nested(depth):
    return b"[" * depth + b"]" * depth


def tree(node, **fields):
    """Put the checkpoint into format 2, with this tree for the item "a"."""

    def change(folder, raw):
        raw["version"] = 2
        for item in raw["items"].values():
            del item["graph"], item["views"]
            item.update(tree={"t": "array", "i": 0}, far=[], origins={})
        raw["items"]["a"].update(tree=node, **fields)

    return change


def array(item="a", **fields):
    return lambda folder, raw: raw["items"][item]["arrays"][0].update(fields)


def uneven(*sizes, **fields):
    def change(folder, raw):
        array("b", part_sizes=sizes, **fields)(folder, raw)
        del raw["items"]["b"]["arrays"][0]["part_bytes"]

    return change


def text_for_tree(text):
    def change(folder, raw):
        tree("here")(folder, raw)
        return json.dumps(raw).encode().replace(b'"here"', text())

    return change


def text_for_info(text):
    def change(folder, raw):
        graph(leaves("keep", [{"code": "here"}]))(folder, raw)
        return json.dumps(raw).encode().replace(b'"here"', text())

    return change


def header(text, claimed=None):
    def change(folder, raw):
        data = text()
        forge_file(folder, raw["items"]["a"]["files"][0], (claimed or len(data)).to_bytes(8, "little") + data)

    return change


def zstd_bomb(folder, raw):
    entry = raw["items"]["b"]["files"][0]
    packer = zstandard.ZstdCompressor(level=1).compressobj()
    whole, zeros = zstandard.decompress((folder / entry["path"]).read_bytes()), bytes(1 << 24)
    forge_file(folder, entry, b"".join([*map(packer.compress, [whole, *[zeros] * 64]), packer.flush()]))


def huge_manifest(folder, raw):
    forge(folder, raw)
    os.truncate(folder / "manifest.json", 1 << 36)
    return False


def columns(of, count, inner):
    return {"t": "columns", "of": of, "n": count, "v": inner}


def value(name, inner):
    return {"t": "value", "class": name, "v": inner}


ENDLESS = value("range", [0, 10**12, 1])
TERABYTES = {"shape": [1 << 41], "part_bytes": limits.PART_BYTES}
BOMBS = {
    "a manifest of 64 GiB": (huge_manifest, "at most 128 MiB"),
    "ten million lists": (text_for_tree(lambda: b"[" + b"[]," * limits.JSON_TOKENS + b"0]"), "more than 10,000,000"),
    "deep nesting": (text_for_tree(lambda: nested(200)), "nests deeper than 64"),
    "bottomless nesting": (text_for_tree(lambda: nested(10**6)), "manifest.json is damaged"),
    "an array larger than its file": (array(shape=[1 << 30]), "larger than its file"),
    "an array past the limit": (array(shape=[1 << 40, 1 << 40]), "declares"),
    "an element of gigabytes": (array(dtype='"V2000000000"'), "larger than its file"),
    "pickled elements": (array(dtype='"O"'), "unknown kind or dtype"),
    "too many dimensions": (array(shape=[1] * 100), "impossible shape"),
    "a part past the limit": (array("b", shape=[1 << 41], part_bytes=1 << 40), "impossible part size"),
    "an uneven part past the limit": (
        uneven(1 << 40, PART_BYTES, shape=[(1 << 40) + PART_BYTES]),
        "impossible part size",
    ),
    "a part of less than nothing": (uneven(3 * PART_BYTES, -PART_BYTES), "impossible part size"),
    "parts that leave a gap": (uneven(PART_BYTES, 1), "do not fill it exactly"),
    "more sizes than parts": (uneven(PART_BYTES, 1, PART_BYTES - 1), "wrong number of parts"),
    "terabytes of zeros": (array("b", **TERABYTES, parts=[None] * (1 << 18)), "needs .* of memory"),
    "terabytes from one file": (array("b", **TERABYTES, parts=[0] * (1 << 18)), "needs .* of memory"),
    "a part that unpacks to a gigabyte": (zstd_bomb, "longer than its tensor"),
    "a header that claims an exabyte": (header(lambda: b" " * 64, 1 << 60), "header claims"),
    "a header of ten million lists": (header(lambda: b"[" + b"[]," * limits.JSON_TOKENS + b"0]"), "more than"),
    "a bottomless header": (header(lambda: nested(10**6)), "not JSON"),
    "a trillion rows": (tree(columns("none", 10**12, None)), "the limit is 100,000,000"),
    "many long columns": (tree(columns("list", 10**8, [columns("none", 10**8, None)] * 20_000)), "machine's memory"),
    "a range as a list": (tree({"t": "list", "v": ENDLESS}), "contradicts"),
    "a range as a column": (tree(columns("scalars", 5, ENDLESS)), "contradicts"),
    "a range as arguments": (tree(value("complex", ENDLESS)), "a range or a cycle is in the place"),
    "ten million lists in a table": (
        text_for_info(lambda: b"[" + b"[]," * limits.JSON_TOKENS + b"0]"),
        "more than 10,000,000",
    ),
    "bottomless nesting in a table": (text_for_info(lambda: nested(10**6)), "manifest.json is damaged"),
    "a tree that refers to nothing": (tree([{"t": "ref", "to": 5}]), "object that is not there"),
    "a tree that refers to a missing item": (tree([{"t": "ref", "to": 0, "item": "c"}]), "'c', which is not there"),
    "a tree that is a key in itself": (
        tree({"t": "set", "v": [{"t": "tuple", "id": 0, "v": [{"t": "ref", "to": 0}]}]}),
        "a key holds itself",
    ),
    "a tree with a malformed link": (tree(None, links=[[0]]), "link between arrays is malformed"),
    "a step past the limit": (lambda folder, raw: raw.update(step=10**400), "out of range"),
    "a newer version": (lambda folder, raw: raw.update(version=99, items=None), "version 99.*Upgrade savegame"),
}


def together(*changes):
    def change(folder, raw):
        for one in changes:
            one(folder, raw)

    return change


def in_list(*tables, **columns):
    """The item is a list that holds node 1, which is the first of these tables."""
    return graph(parents("list", [1]), *tables, **columns)


def zeros(count, dtype="int8"):
    """Add array 1, which takes up no room on the disk."""
    parts = [None] * -(-count * np.dtype(dtype).itemsize // limits.PART_BYTES)
    spec = {"name": "a.zeros", "kind": "numpy", "dtype": dtype, "shape": [count], "part_bytes": limits.PART_BYTES}
    return lambda folder, raw: raw["items"]["a"]["arrays"].append({**spec, "parts": parts})


def view(rows=1, **fields):
    whole = {"name": "a.0", "kind": "numpy", "dtype": "int64", "shape": [4], "strides": [8], "offsets": [0], "base": 0}
    listed = graph(parents("list", range(1, 1 + rows)), leaves("array", [-1] * rows))
    return together(listed, item(views=[{**whole, **fields}]))


def link(**fields):
    whole = {"array": 0, "row": None, "item": "b", "leader": 0, "leader_row": None, "offset": 0}
    return item(links=[list({**whole, "strides": [8], "leader_strides": [1], **fields}.values())])


def mapped(**fields):
    """A read-only map of the item's own file."""

    def change(folder, raw):
        file = folder / raw["items"]["a"]["files"][0]["path"]
        note = {"file": str(file), "size": file.stat().st_size, "time": 0, "hash": "", "plain": True}
        layout = {"offset": 0, "dtype": "uint8", "shape": [8], "strides": [1]}
        in_list(leaves("mapped", [{**note, **layout, **fields}]))(folder, raw)

    return change


def part(inner, **fields):
    info = {"graph": inner, "origins": {}, "links": [], "views": [], "first": 0, "count": 1}
    return in_list(leaves("part", [{**info, **fields}]))


def tuples_as_key(count, width):
    """A set with a chain of tuples, each of which holds the next so many times."""
    chain = parents("tuple", *([3 + level] * width for level in range(count)))
    return in_list(parents("set", [2]), chain, NONE)


NONE, STORED = {"t": "none", "n": 1}, {"array": 1}
OVERFLOWING = {"shape": [(1 << 20) + 1], "strides": [1 << 44]}  # it ends at 2 ** 64, which NumPy takes for 0
A_RANGE = parents("value", [3, 4, 5], **{"class": "range"}), leaves("int", [0, 10**12, 1])
A_PAIR = {"class": "collections:Pair", "kind": "namedtuple", "keys": ["only"]}
# For a run whose item "a" is a list of one array of 32 bytes, and whose item "b" is an array.
GRAPHS = {
    "an unknown table": (in_list({"t": "pickle", "n": 1}), "unknown table"),
    "an empty table": (in_list({"t": "none", "n": 0}), "a table is empty"),
    "a cell past the last node": (graph(parents("list", [2]), NONE), "points to a node that is not there"),
    "a cell before the first node": (graph(parents("list", [-1]), NONE), "points to a node that is not there"),
    "a root that is not there": (graph(), "points to a node that is not there"),
    "a cell that is no number": (in_list(NONE, steps=[1, "1"]), "of the wrong type"),
    "fewer steps than cells": (in_list(NONE, steps=[1]), "more codes than steps"),
    "more counts than containers": (in_list(NONE, counts=[1, 0]), "counts do not fit its tables"),
    "a count past the cells": (in_list(NONE, counts=[2]), "cells do not fit its counts"),
    "a negative count": (in_list(parents("list", []), counts=[2, -1]), "cells do not fit its counts"),
    "counts whose sum overflows": (
        in_list(parents("list", [], []), counts=[3, (1 << 63) - 1, (1 << 63) - 1]),
        "cells do not fit its counts",
    ),
    "a key without a value": (in_list(parents("dict", [2]), NONE), "wrong number of children"),
    "more values than names": (
        in_list(parents("dict", [2, 3], named=True), parents("tuple", []), NONE),
        "wrong number of children",
    ),
    "names that are no tuple": (in_list(parents("dict", [0, 2], named=True), NONE), "names of a dict are no tuple"),
    "a record without its field": (in_list(parents("record", [], **A_PAIR)), "wrong number of children"),
    "an object without a state": (
        in_list(parents("object", [], kind="module", **{"class": "a:B"})),
        "wrong number of children",
    ),
    "a billion objects in one cell": (
        in_list(parents("objects", [2], shape=[10**9]), NONE),
        "wrong number of children",
    ),
    "objects in a negative shape": (in_list(parents("objects", [2], shape=[-1, -1]), NONE), "impossible shape"),
    "a table without its data": (in_list({"t": "int", "n": 1}), "'v' is missing"),
    "fewer numbers than rows": (in_list({"t": "int", "n": 2, "v": [1]}), "wrong number of rows"),
    "a scalar of gigabytes": (in_list(leaves("scalar", [0], dtype='"S2000000000"')), "of the wrong type"),
    "a pickled scalar": (in_list({"t": "scalar", "n": 1, "dtype": '"O"', "v": {"base64": "A" * 12}}), "not a plain"),
    "texts longer than their bytes": (in_list({"t": "str", "n": 1, "v": {"base64": "AAAA"}, "sizes": [4]}), "sizes"),
    "a column in no array": (in_list({"t": "int", "n": 1, "v": STORED}), "lies in no array"),
    "an array that is not there": (in_list(leaves("array", [1])), "is malformed"),
    "a view that is not there": (in_list(leaves("array", [-1])), "is malformed"),
    "a trillion values": (in_list({"t": "none", "n": 10**12}), "the limit is 1,000,000,000"),
    "many long tables": (in_list(*[{"t": "none", "n": 10**8}] * 20_000), "the limit is 1,000,000,000"),
    "a trillion cells": (
        together(zeros(10**12), in_list(NONE, codes=STORED, steps=STORED)),
        "the limit is 1,000,000,000",
    ),
    "more values than memory": (in_list({"t": "none", "n": limits.VALUES - 1}), "machine's memory"),
    "a column longer than its table": (
        together(zeros(10**11), in_list({"t": "bytes", "n": 1, "v": {"base64": ""}, "sizes": STORED})),
        "wrong number of rows",
    ),
    "a text larger than memory": (
        together(zeros(10**11, "uint8"), in_list({"t": "bytes", "n": 1, "v": STORED, "sizes": [10**11]})),
        "machine's memory|cannot be allocated",
    ),
    "a range as arguments": (
        in_list(parents("value", [2], **{"class": "complex"}), *A_RANGE),
        "a range or a cycle is in the place",
    ),
    "a tuple that holds itself": (in_list(parents("tuple", [1])), "hold each other"),
    "tuples that hold each other": (in_list(parents("tuple", [2], [1])), "hold each other"),
    "a named tuple that holds itself": (in_list(parents("record", [1], **A_PAIR)), "hold each other|not at hand"),
    "a frozen set that holds itself": (in_list(parents("frozenset", [1])), "hold each other"),
    "a key that holds itself": (in_list(parents("dict", [2, 0]), parents("tuple", [2])), "a key holds itself"),
    "a key that would overflow the stack": (tuples_as_key(200_000, 1), "nests deeper than 10,000"),
    "a key that would be hashed for ever": (tuples_as_key(60, 2), "keys unfold to more than"),
    "a list as a key": (in_list(parents("set", [0])), "unhashable"),
    "a reference into a missing item": (in_list(leaves("ref", [0], item="c")), "'c', which is not there"),
    "a reference past an item's end": (in_list(leaves("ref", [1], item="b")), "object of 'b' that is not there"),
    "a reference before an item's start": (in_list(leaves("ref", [-1], item="b")), "object of 'b' that is not there"),
    "a view past its array": (view(offsets=[8]), "does not lie within its array"),
    "a view before its array": (view(strides=[-8]), "does not lie within its array"),
    "a view whose end overflows": (view(**OVERFLOWING), "does not lie within its array"),
    "a view past another item's array": (view(base_item="b", offsets=[1 << 20]), "does not lie within its array"),
    "a view of no array": (view(base=1), "lies in no array"),
    "a view of itself": (view(base=-1), "lies in no array"),
    "a view of a row of no stack": (view(base_row=0), "lies in no array"),
    "a view into a missing item": (view(base_item="c"), "is malformed.*'c'"),
    "a view of pickled elements": (view(dtype='"O"'), "unknown kind or dtype"),
    "a view with too few strides": (view(strides=[]), "laid out as no array is"),
    "a view with too few offsets": (view(rows=2), "is malformed|IndexError"),
    "a link that is too short": (item(links=[[0, None]]), "link between arrays is malformed"),
    "a link to an item that is no name": (link(item=[]), "link between arrays is malformed"),
    "a link of no array": (link(array=1), "array that is not there"),
    "a link to no array": (link(leader=-1), "array that is not there"),
    "a link to a row of no stack": (link(leader_row=0), "array that is not there"),
    "a link with too many strides": (link(strides=[8, 8]), "the strides of another"),
    "a link past the limit": (link(offset=1 << 60), "impossible offset or stride"),
    "origins that are a list": (item(origins=[]), "'origins' is missing or of the wrong type"),
    "an origin with an unknown mark": (item(origins={"a.0": "lost"}), "neither an id nor a known mark"),
    "an origin past the last node": (item(origins={"a.0": 2}), "marked with a node that is not there"),
    "an origin before the first node": (item(origins={"a.0": -1}), "marked with a node that is not there"),
    "a map past its file": (mapped(offset=1 << 20), "does not lie within the file"),
    "a map whose end overflows": (mapped(**OVERFLOWING), "does not lie within the file"),
    "a map of a file that is shorter": (mapped(size=1 << 30, shape=[1 << 30]), "is gone or has another size"),
    "a map of pickled elements": (mapped(dtype='"O"'), "unknown kind or dtype"),
    "a map of a file descriptor": (mapped(file=1), "'file' is missing or of the wrong type"),
    "a writable map past its file": (
        array(mapped={"file": "rows", "offset": 8, "size": 32}),
        "does not lie within the file",
    ),
    "a part with a cell that points nowhere": (part(stored_graph(parents("list", [1]))), "node that is not there"),
    "a part with arrays that are not there": (part(stored_graph(NONE), count=2), "arrays that are not there"),
    "a part that refers to another item": (part(stored_graph(leaves("ref", [0], item="b"))), "which is not there"),
}


def places_for(name):
    """Changes that put this name wherever a checkpoint names a class or a function. The argument is the text "x"."""
    text, named = leaves("str", ["x"]), {"class": name}
    code = [{"code": name, "new": True}]
    yield from (in_list(leaves("keep", [info])) for info in (*code, {"code": name}, {"output": name}))
    yield in_list(parents("pointer", [2], kind="method", v=code), text)
    yield in_list(parents("value", [2], **named), text)
    yield in_list(parents("enum", [2], v=[{"name": "x"}], **named), text)
    yield in_list(parents("list", [2], **named), text)
    yield in_list(parents("dict", [2, 2], **named), text)
    yield in_list(parents("dict", [2, 2], factory=name, **{"class": "default"}), text)
    for kind in ("object", "namedtuple", "namespace"):
        yield in_list(parents("record", [2], kind=kind, keys=["x"], **named), text)
    for kind in ("state_dict", "registered", "declared", "generator", "module", "optimizer", "env", "pytree"):
        yield in_list(parents("object", [2], kind=kind, **named), text)
        blueprint = parents("extras", [1, 2], kind="blueprint")
        yield in_list(parents("object", [2], kind=kind, **named), parents("dict", [3, 3]), text, blueprint)
    yield tree([{"t": "keep", "code": name, "new": True}])
    yield tree([{"t": "value", "v": "x", **named}])
    yield tree([{"t": "record", "kind": "object", "k": ["x"], "v": ["x"], **named}])
    yield tree([{"t": "object", "kind": "registered", "v": "x", **named}])
