"""Results as Markdown tables and a chart."""

from benchmarks.gpu import report as gpu
from benchmarks.gpu.report import table
from benchmarks.machine import STAGING_BYTES
from savegame.policy.quantities import format_size

TITLES = {
    "small": "Small model and Adam",
    "large": "Large model and Adam",
    "frozen": "Large model and Adam, 90% frozen",
    "atari": "Atari replay, 1% new",
    "floats": "Float replay, 1% new",
    "tensors": "10,000 small tensors",
}
BESIDE_ORBAX = ("small", "large", "floats")  # the JAX cases of `make bench`. A GPU's benchmark has the others too.
_JAX_CASES = {name: TITLES[name] for name in BESIDE_ORBAX} | {
    name: gpu.TITLES[name] for name in ("env-major", "host", "loop", "env-major-loop", "huge")
}
JAX_TITLES = {name: f"JAX: {title[0].lower()}{title[1:]}" for name, title in _JAX_CASES.items()}
_ON_TWO = {
    "small": "small model, replicated",
    "replicated": "larger model, replicated",
    "sharded": "larger model, sharded",
}
_GPU_NAMES = {"small": "small", "large": "large", "floats": "buffer", "huge": "huge"}
RING = "savegame, Ring"


def ms(seconds):
    return f"{seconds * 1000:.1f}" if seconds < 0.1 else f"{seconds * 1000:,.0f}"


def best_peer(result, figure):
    tools = result["tools"].items()
    return min(one["later"][figure] for name, one in tools if one["correct"] and not name.startswith("savegame"))


def targets(results):
    """(what is measured, the ratio, its bound). A bound below zero is a least value."""

    def ours(workload, figure, tool="savegame"):
        return results[workload]["tools"][tool]["later"][figure]

    for name in (name for name in TITLES if name in results):
        result, title, tools = results[name], TITLES[name], results[name]["tools"]
        if name in ("small", "large"):
            bound = 0.5 if name == "small" else 1.1  # the large one's is bound by the copy
            yield f"{title}: stall / best peer's", ours(name, "stall") / best_peer(result, "stall"), bound
        yield f"{title}: training time lost / best peer's", ours(name, "lost") / best_peer(result, "lost"), 0.5
        if name == "large":
            yield f"{title}: durable / raw write", ours(name, "durable") / result["write"], 1.2
        if name in ("frozen", "floats"):
            yield (
                f"{title}: bytes written / changed",
                ours(name, "bytes") / result["changed"],
                1.2 if name == "frozen" else 3,
            )
        if RING in tools:
            yield f"{title}, hashing: stall / hash pass", ours(name, "stall") / result["hash"], 1.1
            yield f"{title}, hashing: stall / best peer's", ours(name, "stall") / best_peer(result, "stall"), 0.5
            yield f"{title}, hashing: durable / best peer's", ours(name, "durable") / best_peer(result, "durable"), 0.15
            for figure in ("stall", "durable"):
                yield (
                    f"{title}, `Ring`: {figure} / best peer's",
                    ours(name, figure, RING) / best_peer(result, figure),
                    0.07,
                )
        if name == "atari":
            theirs = ours(name, "stall", "torch.save")
            yield f"{title}, hashing: stall / `torch.save`'s", ours(name, "stall") / theirs, 0.1
            yield f"{title}, `Ring`: stall / `torch.save`'s", ours(name, "stall", RING) / theirs, 0.02
            sizes = [tools[tool]["first"]["bytes"] for tool in ("torch.save", "savegame")]
            yield "Atari replay: `torch.save`'s size / the first checkpoint's", sizes[0] / sizes[1], -50
        if name == "tensors":
            yield f"{title}: stall / `torch.save`'s", ours(name, "stall") / ours(name, "stall", "torch.save"), 0.5
        if name != "frozen":
            yield (
                f"{title}: cold restore / `torch.load`'s",
                tools["savegame"]["restore"] / tools["torch.save"]["restore"],
                1,
            )
    for name, one in results.get("first", {}).items():
        yield f"First timed save of {name}: stall / best peer's", one["stall"] / one["peer"], 0.5
        yield f"First timed save of {name}: extra memory / its size", one["memory"] / one["bytes"], 0.25
    if envs := results.get("envs"):
        yield f"{envs['count']} CartPoles: stall / `pickle.dumps`", envs["stall"] / envs["dumps"], 1
    if scaling := results.get("scaling"):
        yield "`Ring`: stall at 8 GB / at 0.8 GB", scaling["8 GB"]["stall"] / scaling["0.8 GB"]["stall"], 2
        yield (
            "`Ring`: extra memory / `staging_bytes`",
            max(one["memory"] for one in scaling.values()) / STAGING_BYTES,
            1.25,
        )
    for kind, times in results.get("deque", {}).items():
        for figure in ("stall", "restore"):
            yield f"Deque of {kind}: {figure} / pickle's", times[figure] / times[f"pickle {figure}"], 1
    for stage, ours in results.get("objects", {}).get("Q-table", {}).items():
        theirs = results["objects"]["Q-table, pickle"][stage]
        yield f"Q-table: {stage} / pickle's", ours["seconds"] / theirs["seconds"], 1
        yield f"Q-table: memory of a {stage} / pickle's", ours["memory"] / theirs["memory"], 2
    for name, one in results.get("shapes", {}).items():
        if one["is_whole"]:
            yield f"{name}: stall / `pickle.dumps`", one["stall"] / one["dumps"], 0.5 if one["has_arrays"] else 1
            yield f"{name}: resume / `pickle.loads`", one["resume"] / one["loads"], 3
    for name, one in results.get("shifting", {}).items():
        yield f"Shifting {name}: bytes written / new", one["mean"], 3
    if one := results.get("lora"):
        yield "LoRA, a save after the first: bytes written / changed", one["written"] / one["changed"], 1.2
    if times := results.get("slow"):
        yield "Slow filesystem: a save and `wait()`, in s", times["slow"]["save"], 3
        yield "Slow filesystem: from SIGTERM to exit, in s", times["slow"]["stop"], 8
        yield "Slow filesystem: a resume's extra time, in s", times["slow"]["resume"] - times["fast"]["resume"], 4
    if "step" in results:
        yield "`step()` with nothing due, in µs", results["step"]["seconds"] * 1e6, 2
    if found := results.get("discovery"):
        yield "`resumable`: a pass with nothing due, in µs", found["pass"] * 1e6, 1
        for name, seconds in found["passes"].items():
            yield f"`savegame run`: a pass of a `{name}` with nothing due, in µs", seconds * 1e6, 1
        yield "`resumable`: an inner loop's time / that without savegame", found["inner"], 1.02
        for size, stalls in found["stalls"].items():
            yield f"`resumable` at {size}: stall / that of listed state", stalls["found"] / stalls["listed"], 1.2
        for library, seconds in found["starts"].items():
            yield f"`savegame run`: CPU time added to the start of a {library} script, in s", seconds, 0.3
    for name, one in results.get("simulators", {}).items():
        yield f"Recording {name}: time added to PPO, in %", one["share"] * 100, 5
    if "training" in results:
        yield "Atari DQN saving every 5 s: steps a second lost, in %", results["training"]["loss"] * 100, 2
    yield from _jax_targets(results.get("jax", {}))
    for name, result in results.get("hosts", {}).items():
        yield f"JAX on two processes, {_ON_TWO[name]}: stall / Orbax's", _stall_beside_orbax(result), 0.5


def _stall_beside_orbax(result):
    stalls = {tool: one["stall"] for tool, one in result["tools"].items()}
    return stalls.pop("savegame") / min(stalls.values())


def jax_processes_table(results):
    tools, rows = list(next(iter(results.values()))["tools"]), []
    for name, result in results.items():
        times = (f"{ms(one['stall'])} / {ms(one['durable'])}" for one in result["tools"].values())
        size, ratio = format_size(result["bytes"]), f"{_stall_beside_orbax(result):.2f}"
        rows.append([_ON_TWO[name], size, ms(result["step"]), *times, ratio])
    about = "Stall / durable, of the slower process. Each stall includes a donating step.\n"
    titles = ["state", "size", "step alone", *tools, "stall / Orbax's"]
    return "\n".join(["### JAX on two processes\n", about, table(titles, rows)])


def _jax_targets(results):
    """Orbax's figure is the better one of its two settings."""
    for name in (name for name in BESIDE_ORBAX if name in results):
        title, tools = JAX_TITLES[name], results[name]["tools"]
        ours, theirs = tools["savegame"], [one for tool, one in tools.items() if tool != "savegame"]
        for figure, bound in {"stall": 0.5, **({"durable": 0.1} if name == "floats" else {})}.items():
            best = min(one["later"][figure] for one in theirs)
            yield f"{title}: {figure} / Orbax's", ours["later"][figure] / best, bound
        yield f"{title}: cold restore / Orbax's", ours["restore"] / min(one["restore"] for one in theirs), 1


def _jax_gpu_targets(results):
    for name in (name for name in JAX_TITLES if name in results):
        title, result = JAX_TITLES[name], results[name]
        ours = result["tools"]["savegame"]
        if name in _GPU_NAMES:
            milliseconds = (ours["later"]["stall"] - result["step"]) * 1000
            yield f"{title}: stall less the step, in ms", milliseconds, gpu.STALL_TARGETS[_GPU_NAMES[name]][0]
        if name in gpu.ENV_MAJOR:
            yield f"{title}: bytes written / changed", ours["later"]["bytes"] / result["changed"], gpu.WRITTEN_TARGET
        if "slower" in ours:
            yield f"{title}: slower by, in %", ours["slower"] * 100, gpu.SLOWER_TARGET


def jax_gpu_markdown(results, notes, *, judged):
    """What `make bench-gpu-jax` prints. A case that restored wrong values meets no target."""
    right = {name: one for name, one in results.items() if name in JAX_TITLES and one["tools"]["savegame"]["correct"]}
    parts = [f"{results['device']}. Times are in ms; those of saves and restores are medians.\n"]
    parts += gpu.verdicts([*_jax_gpu_targets(right), *_jax_targets(right)], judged=judged)
    return "\n".join([*parts, *(f"{note}\n" for note in notes), jax_tables(results)])


def _jax_loop_table(result):
    ours = result["tools"]["savegame"]
    row = ["savegame" + ("" if ours["correct"] else " (wrong values)"), gpu.ms(ours["step"])]
    row += [gpu.percent(ours["slower"]), gpu.percent(ours["error"])]
    about = f"{format_size(result['bytes'])}, saved every {result['period']} s.\n"
    return [about, table(["tool", "step", "slower", "error"], [row])]


def jax_tables(results):
    parts = []
    for name in (name for name in JAX_TITLES if name in results):
        result, rows = results[name], []
        parts.append(f"### {JAX_TITLES[name]}\n")
        if "period" in result:
            parts += _jax_loop_table(result)
            continue
        device = "the host" if name == "host" else results["device"]
        for tool, one in result["tools"].items():
            later, first = one["later"], one["first"]
            cells = [tool + ("" if one["correct"] else " (wrong values)")]
            cells += [ms(later["call"]), ms(later["stall"]), ms(later["durable"]), format_size(later["bytes"])]
            rows.append([*cells, ms(one["restore"]), f"{ms(first['stall'])} / {ms(first['durable'])}"])
        parts += [
            f"{format_size(result['bytes'])} on {device}, of which {format_size(result['changed'])} changes "
            f"between saves. Each stall includes a donating step, which alone takes {ms(result['step'])} ms.\n",
            table(["tool", "call", "stall", "durable", "written", "restore", "first save: stall / durable"], rows),
        ]
    return "\n".join(parts)


def _comparison(result):
    def line(name, later, first=None, restore=None):
        cells = [name, ms(later["stall"]), ms(later["lost"]) if "lost" in later else "", ms(later["durable"])]
        cells.append(format_size(later["bytes"]))
        cells.append(format_size(round(later["memory"], -6)).replace("0 B", "0"))
        opening = f"{ms(first['stall'])} / {ms(first['durable'])} / {format_size(first['bytes'])}" if first else ""
        return [*cells, ms(restore) if restore else "", opening]

    rows = []
    for name, one in result["tools"].items():
        later = {**one["later"], "memory": max(one["later"]["memory"], one["first"]["memory"])}
        rows.append(line(name + ("" if one["correct"] else " (wrong values)"), later, one["first"], one["restore"]))
        if "audits" in one:
            rows.append(line(f"{name}, opening audits", one["audits"]))
    columns = ["tool", "stall", "lost", "durable", "written", "memory", "restore"]
    columns.append("first save: stall / durable / written")
    about = f"{format_size(result['bytes'])}, of which {format_size(result['changed'])} changes between saves."
    write = (
        f", a plain copy {ms(result['copy'])} ms and a raw write {ms(result['write'])} ms" if "write" in result else ""
    )
    limits = f"One hash pass takes {ms(result['hash'])} ms{write}."
    return f"{about} {limits}\n\n{table(columns, rows)}"


def target_table(results):
    rows = [
        [what, f"{value:.3g}", f"≤ {bound}" if bound > 0 else f"≥ {-bound}", "yes" if met else "**no**"]
        for what, value, bound in targets(results)
        for met in [value <= bound if bound > 0 else value >= -bound]
    ]
    return table(["measure", "result", "target", "met"], rows)


def markdown(results):
    speeds = ", ".join(f"{name} {rate:.2f}" for name, rate in results["limits"].items())
    parts = [f"{results['machine']}. {results['versions']}. Limits in GB/s: {speeds}.\n"]
    parts += ["### Targets\n", target_table(results)]
    for name in (name for name in TITLES if name in results):
        parts += [f"### {TITLES[name]}\n", _comparison(results[name])]
    if "jax" in results:
        parts.append(jax_tables(results["jax"]))
    if "hosts" in results:
        parts.append(jax_processes_table(results["hosts"]))
    if "first" in results:
        rows = [
            [name, ms(one["stall"]), ms(one["earlier"]), format_size(one["memory"]), ms(one["peer"])]
            for name, one in results["first"].items()
        ]
        titles = ["buffer", "stall", "longest earlier `step`", "memory", "best peer's first stall"]
        parts += ["### The first timed save\n", table(titles, rows)]
    if envs := results.get("envs"):
        about = f"{envs['count']} CartPoles stall {ms(envs['stall'])} ms, and pickling them takes {ms(envs['dumps'])}."
        parts += ["### A vector env\n", f"{about}\n"]
    if "scaling" in results:
        rows = [
            [size, ms(one["stall"]), ms(one["first"]), ms(one["restore"]), format_size(one["memory"])]
            for size, one in results["scaling"].items()
        ]
        parts += ["### A larger ring\n", table(["buffer", "stall", "first stall", "resume", "memory"], rows)]
    if "deque" in results:
        figures = ["stall", "pickle stall", "restore", "pickle restore"]
        rows = [[kind, *(ms(times[figure]) for figure in figures)] for kind, times in results["deque"].items()]
        parts += ["### A deque of 100,000 transitions\n", table(["fields", *figures], rows)]
    if "objects" in results:
        rows = [
            [name, *(cell for one in stages.values() for cell in (ms(one["seconds"]), format_size(one["memory"])))]
            for name, stages in results["objects"].items()
        ]
        parts += ["### Many small objects\n", table(["state", "durable", "memory", "resume", "memory"], rows)]
    if "shapes" in results:
        rows = [
            [name, *(ms(one[key]) for key in ("stall", "dumps", "resume", "loads")), format_size(one["memory"])]
            for name, one in results["shapes"].items()
        ]
        titles = ["state", "stall", "`pickle.dumps`", "resume", "`pickle.loads`", "memory of a save"]
        parts += ["### Shapes of plain data\n", table(titles, rows)]
    if "shifting" in results:
        rows = [
            [name, format_size(one["bytes"]), str(one["files"]), ms(one["stall"]), f"{one['most']:.2f}"]
            for name, one in results["shifting"].items()
        ]
        parts += [
            "### Buffers that shift\n",
            table(["buffer", "size", "files", "stall", "written / new, worst save"], rows),
        ]
    if one := results.get("lora"):
        row = [
            str(one["tensors"]),
            *(format_size(one[key]) for key in ("first", "changed", "written")),
            ms(one["stall"]),
        ]
        titles = ["adapter tensors", "first save", "changed by a step", "largest later save", "later stall"]
        parts += ["### LoRA\n", table(titles, [row])]
    if "slow" in results:
        rows = [[name, *(ms(one[key]) for key in ("save", "stop", "resume"))] for name, one in results["slow"].items()]
        parts += ["### A slow filesystem\n", table(["disk", "save and `wait()`", "SIGTERM to exit", "resume"], rows)]
    if "discovery" in results:
        rows = [[size, ms(one["found"]), ms(one["listed"])] for size, one in results["discovery"]["stalls"].items()]
        parts += ["### Found and listed state\n", table(["state", "stall with `resumable`", "listed by hand"], rows)]
    if "simulators" in results:
        rows = [
            [name, f"{one['added'] * 1e6:.1f}", f"{one['share']:.1%}", f"{one['steps']:,}", ms(one["resume"])]
            for name, one in results["simulators"].items()
        ]
        titles = ["env", "recording, µs an env step", "of PPO's time", "env steps", "resume with its replay"]
        parts += ["### Recorded simulators\n", table(titles, rows)]
    if one := results.get("training"):
        parts += [
            "### Atari DQN\n",
            f"{one['without']:.1f} steps a second without saving and {one['with']:.1f} with: a loss of "
            f"{one['loss']:.2%}, with a standard error of {one['error']:.2%}.\n",
        ]
    return "\n".join(parts)


def chart(results, path):
    import matplotlib.figure

    names = [name for name in ("small", "large", "atari", "floats") if name in results]
    if not names:
        return
    figure = matplotlib.figure.Figure(figsize=(11, 3.1 * -(-len(names) // 2)), layout="constrained")
    for place, name in enumerate(names, 1):
        axes, tools = figure.add_subplot(-(-len(names) // 2), 2, place), results[name]["tools"]
        order = sorted(tools, key=lambda tool: -tools[tool]["later"]["stall"])
        labels = [tool + ("" if tools[tool]["correct"] else " (wrong values)") for tool in order]
        colours = ["#d9480f" if tool.startswith("savegame") else "#495057" for tool in order]
        for kind, alpha in (("durable", 0.25), ("stall", 1)):
            axes.barh(labels, [tools[tool]["later"][kind] * 1000 for tool in order], color=colours, alpha=alpha)
        for row, tool in enumerate(order):
            later = tools[tool]["later"]
            axes.text(
                later["durable"] * 1100, row, f"{ms(later['stall'])} / {ms(later['durable'])}", va="center", size=8
            )
        axes.set(xscale="log", xlim=(1, 10_000 * max(one["later"]["durable"] for one in tools.values())))
        axes.set_title(f"{TITLES[name]}, {format_size(results[name]['bytes'])}", loc="left", size=11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("milliseconds a save, log scale. Dark: training is stalled. Light: until durable.", size=10)
    figure.savefig(path, dpi=100)
