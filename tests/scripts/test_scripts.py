"""A few of the scripts. `python -m tests.scripts` runs more, and explains a failure."""

import ast
import collections

from tests.scripts import cases, catalogue, trials, writing
from tests.scripts.catalogue import IDIOMS
from tests.scripts.trials import FAILURES, Outcome


def test_no_script_is_wrong_or_refused_and_nine_in_ten_are_exact():
    verdicts = list(trials.on_servers(trials.judge, map(cases.draw, range(60)), jobs=2))

    def summary(outcomes):
        chosen = (one for one in verdicts if one.outcome in outcomes)
        return "\n".join(f"seed {one.case.seed} is {one.outcome.value}: {one.detail}" for one in chosen)

    assert not summary(FAILURES), summary(FAILURES)
    exact = [one for one in verdicts if one.outcome is Outcome.EXACT]
    assert len(exact) >= 0.9 * len(verdicts), summary([Outcome.INEXACT, Outcome.FALSE_GAP])


def test_state_in_unusual_places_is_exact():
    def case(idiom, holder, container="bare", interface="resumable", shape="flat", stops=(6, 15)):
        part = cases.Part(idiom, {"AT": 4, "LATER": 11, "PERIOD": 3, "SIZE": 5, "SEED": 7}, holder, container)
        stopping = tuple(cases.Stop("SIGTERM", step) for step in stops)
        return cases.Case(0, (part,), interface, "function", False, 5, stopping, shape)

    of_late_modules = ("swapped_function", "partial_of_generator", "nested_counts", "swapped_class", "hook_added")
    of_parameters = ("gradient_accumulation", "gradients_kept_across_steps", "last_gradient_norm", "freezing")
    chosen = [
        *(case(idiom, "found_by_name") for idiom in (*of_late_modules, "hook_removed", "process_pool_executor")),
        case("environment_variable", "imported_in_loop", shape="phases"),
        case("scripted_counter", "bound_method", interface="checkpointer"),
        case("batches", "closure", "set"),
        case("batches_of_counting_data", "class_attribute", interface="checkpointer"),
        case("patched_method", "attribute", shape="phases"),
        case("env_replaced", "attribute", stops=(5, 8)),
        case("thread_local", "closure", "set"),
        case("sort_key", "attribute"),
        case("tee", "callable_object", "dict_key"),
        case("process_pool_executor", "found_by_name", shape="phases"),
        case("gradient_scaler", "found_by_name"),
        *(case(idiom, "closure", interface="checkpointer", stops=(5, 14)) for idiom in of_parameters),
        case("semaphore", "found_by_name"),
        case("wall_clock_and_log", "found_by_name"),
        case("generator_used_up_in_loop", "function_attribute", interface="checkpointer"),
        case("added_parameter_group", "bound_method", interface="checkpointer"),
        case("reset_of_head_and_optimizer", "class_attribute", interface="checkpointer"),
    ]
    verdicts = trials.on_servers(trials.judge, chosen, jobs=2)
    assert [f"{one.case}: {one.detail}" for one in verdicts if one.outcome is not Outcome.EXACT] == []


def test_a_seed_always_gives_the_same_valid_script():
    for seed in range(100):
        files = writing.write(cases.draw(seed), uses_savegame=True)
        assert files == writing.write(cases.draw(seed), uses_savegame=True)
        for name, text in files.items():
            compile(text, name, "exec")


def test_no_idiom_defines_a_name_that_another_uses():
    assert len(IDIOMS) == len(catalogue.read_all())
    users = collections.defaultdict(set)
    for idiom in IDIOMS.values():
        for word in writing.BARE_WORD.findall(idiom.text):
            users[word].add(idiom.name)
    for idiom in IDIOMS.values():
        for node in ast.parse(idiom.definitions).body:
            targets = node.targets if isinstance(node, ast.Assign) else []
            names = [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else map(ast.unparse, targets)
            assert [name for name in names if users[name] - {idiom.name}] == []
