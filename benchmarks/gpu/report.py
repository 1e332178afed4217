"""Results as Markdown tables."""

TITLES = {
    "small": "Small model and Adam",
    "large": "Large model and Adam",
    "buffer": "Buffer, 1% new, no hint",
    "huge": "Larger buffer, 1% new, no hint",
    "env-major": "Env-major buffer, 1% new, no hint",
    "host": "Env-major buffer on the host, 1% new, no hint",
    "loop": "Launch-bound loop",
    "env-major-loop": "Launch-bound loop, env-major",
}
# The target in ms on an H100, and what stands for it on a slower host: a fraction of the first release's stall.
STALL_TARGETS = {"small": (1.5, 0.86), "large": (3, 0.14), "buffer": (5, 0.068), "huge": (15, None)}
ENV_MAJOR = ("env-major", "host")
WRITTEN_TARGET, SLOWER_TARGET = 3, 2  # times the bytes that changed, and percent


def table(columns, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows)) + "\n"


def ms(seconds):
    return f"{seconds * 1000:.2f}" if seconds < 0.1 else f"{seconds * 1000:,.0f}"


def mb(nbytes):
    return f"{nbytes / 1e6:,.1f} MB"


def percent(fraction):
    return f"{fraction:.1%}"


COLUMNS = {
    "stall": ms,
    "first stall": ms,
    "written": mb,
    "changed": mb,
    "cold restore": ms,
    "warm restore": ms,
    "step": ms,
    "slower": percent,
    "error": percent,
}


def targets(measured):
    """(what is measured, its value, its bound), for the workloads that were run."""
    for name, title in TITLES.items():
        tools = {tool: one for tool, one in measured.get(name, {}).items() if one.get("correct")}
        if "savegame" not in tools:
            continue
        ours = tools["savegame"]
        if name in STALL_TARGETS:
            target, fraction = STALL_TARGETS[name]
            yield f"{title}: stall in ms", ours["stall"] * 1000, target
            if fraction and "baseline" in tools:
                yield f"{title}: stall / baseline's", ours["stall"] / tools["baseline"]["stall"], fraction
        if name in ENV_MAJOR:
            yield f"{title}: bytes written / changed", ours["written"] / ours["changed"], WRITTEN_TARGET
        if "slower" in ours:
            yield f"{title}: slower by, in %", ours["slower"] * 100, SLOWER_TARGET
        if name == "large" and "torch.save" in tools:
            for figure in ("cold restore", "warm restore"):
                yield f"{title}: {figure} / `torch.load`'s", ours[figure] / tools["torch.save"][figure], 1


def comparison(tools):
    done = {tool: one for tool, one in tools.items() if "failed" not in one}
    parts = []
    if done:
        first = next(iter(done.values()))
        figures = [figure for figure in COLUMNS if figure in first]
        rows = [
            [tool if one["correct"] else f"{tool} (wrong values)", *(COLUMNS[name](one[name]) for name in figures)]
            for tool, one in done.items()
        ]
        parts += [f"{mb(first['bytes'])} in all.\n", table(["tool", *figures], rows)]
    parts += [f"{tool} failed: {one['failed']}\n" for tool, one in tools.items() if "failed" in one]
    parts += [f"{tool} warned: {message}\n" for tool, one in done.items() for message in one["warnings"]]
    return parts


def verdicts(found, *, judged):
    """The section on targets, from what `targets` yields."""

    def verdict(value, bound):
        if not judged:
            return "not judged"
        return "yes" if value <= bound else "**no**"

    parts = []
    if not judged:
        parts.append(
            "**A rehearsal.** The targets are for a GPU at full size, and these figures say nothing of that.\n"
        )
    rows = [[what, f"{value:.3g}", f"≤ {bound:.2g}", verdict(value, bound)] for what, value, bound in found]
    return [*parts, "### Targets\n", table(["measure", "result", "target", "met"], rows)]


def markdown(results):
    measured = results["measured"]
    parts = [f"{results['machine']}. Times are in ms; those of saves and restores are medians.\n"]
    parts += verdicts(targets(measured), judged=results["device"] == "cuda" and results["scale"] == 1)
    for name, title in TITLES.items():
        if name in measured:
            parts += [f"### {title}\n", *comparison(measured[name])]
    return "\n".join(parts)
