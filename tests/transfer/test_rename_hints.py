"""The `rename=` that `warm_start` recommends pairs each weight with its own layer, or there is none."""

import ast
import random
import re

import pytest
import torch
from torch import nn

from savegame import StateMismatchError, warm_start


def module_of(shapes):
    root = nn.Module()
    for name, shape in shapes.items():
        *owners, leaf = name.split(".")
        layer = root
        for owner in owners:
            if not hasattr(layer, owner):
                layer.add_module(owner, nn.Module())
            layer = getattr(layer, owner)
        layer.register_buffer(leaf, torch.zeros(shape))
    return root


def hint_of(module, source, **options):
    try:
        text = str(warm_start(module, source, item=None, dry_run=True, **options))
    except StateMismatchError as error:
        text = str(error)
    found = re.search(r"(?:pass rename=|as in )(\{.*\})", text)
    return found and ast.literal_eval(found[1])


def follow(saved, live, **options):
    """The hint, and where each of the module's weights came from once it is followed."""
    names, module = sorted(saved), module_of(live)
    source = {name: torch.full(saved[name], float(number)) for number, name in enumerate(names, 1)}
    if (hint := hint_of(module, source, **options)) is None:
        return None, {}
    warm_start(module, source, item=None, rename=hint, resize=True)
    return hint, {name: names[int(w.max()) - 1] for name, w in module.state_dict().items() if w.any()}


def square(names):
    return dict.fromkeys(names.split() if isinstance(names, str) else names, (2, 2))


def mlp(prefix, *sizes):
    return {f"{prefix}{2 * i}.weight": pair for i, pair in enumerate(zip(sizes[1:], sizes, strict=False))}


@pytest.mark.parametrize("layers", [[""], [f"model.layers.{i}.attention." for i in range(32)]])
@pytest.mark.parametrize("prefix", ["", "base_model.wrapped."])
def test_adapters_as_peft_writes_them(layers, prefix):
    owners = [f"{layer}{p}_proj.lora_{side}" for layer in layers for p in "qkv" for side in "AB"]
    right = {f"{owner}.default.weight": f"{prefix}{owner}.weight" for owner in owners}
    hint, found = follow(square(right.values()), square(right))
    assert found == right and len(hint) <= 6


@pytest.mark.parametrize(
    "saved, live",
    [
        ("actor.0.weight critic.0.weight", "pi.0.weight vf.0.weight"),
        ("actor.0.weight critic.0.weight", "0.weight"),
        ("0.weight 2.weight", "actor.0.weight actor.2.weight critic.0.weight critic.2.weight"),
        ("fc1.weight fc2.weight", "0.weight 2.weight"),
        ("encoder.weight", "decoder.weight head.weight"),
        ("layers.0.fc.weight layers.1.fc.weight", "layers.0.fc.weight layers.2.fc.weight"),
        ("q_proj.weight q_proj.lora.weight", "q_proj.weight k_proj.lora.weight"),
        ("CONSTANTS.c0 CONSTANTS.c1", "0.weight 2.weight"),
    ],
)
def test_no_hint_where_the_names_do_not_decide(saved, live):
    assert follow(square(saved), square(live)) == (None, {})


def test_sizes_decide_between_names_that_are_equally_alike():
    saved = {**mlp("critic.", 4, 8, 8, 1), **mlp("actor.", 4, 8, 8, 3)}
    hint, _ = follow(saved, {**mlp("pi.", 4, 8, 8, 3), **mlp("vf.", 4, 8, 8, 1)})
    assert hint == {"actor": "pi", "critic": "vf"}


def test_names_count_for_more_than_sizes():
    saved = {**mlp("net.actor.", 4, 8, 3), **mlp("net.critic.", 4, 8, 1)}
    assert follow(saved, mlp("actor.", 4, 8, 1))[1] == {f"actor.{i}.weight": f"net.actor.{i}.weight" for i in (0, 2)}


def test_sizes_alone_give_no_hint():
    assert follow({"fc1.weight": (8, 4), "fc2.weight": (3, 8)}, mlp("", 4, 8, 3)) == (None, {})


def test_names_that_agree_give_no_hint_if_most_sizes_differ_and_the_source_has_more():
    critic, live = mlp("critic.", 7, 8, 1), mlp("", 4, 8, 3)
    assert follow({**critic, "fc1.weight": (8, 4), "fc2.weight": (3, 8)}, live) == (None, {})
    assert follow(critic, live)[0] == {"critic": ""}


def test_a_hint_keeps_what_is_paired_and_the_rules_that_were_given():
    saved, live = square("std old.w 0.weight 2.weight"), square("std new.w mlp.0.weight mlp.2.weight")
    _, found = follow(saved, live, rename={"old": "new"})
    assert found == {"std": "std", "new.w": "old.w", "mlp.0.weight": "0.weight", "mlp.2.weight": "2.weight"}


@pytest.mark.parametrize("seed", range(40))
def test_random_renamings_are_undone_or_get_no_hint(seed):
    chance = random.Random(seed)
    owners = [
        [tower, "blocks", str(block), part]
        for tower in chance.sample(["actor", "critic", "target"], chance.randint(1, 3))
        for block in range(chance.randint(1, 12))
        for part in ("up", "down")
    ]
    place, swap = chance.randrange(5), chance.choice([{}, {"blocks": "h"}, {"up": "fc1", "down": "fc2"}])
    right = {}
    for owner in owners:
        changed = [swap.get(part, part) for part in [*owner[:place], "inner", *owner[place:]]]
        pair = [".".join([*owner, "weight"]), ".".join([*changed, "weight"])]
        right[pair[seed % 2]] = pair[1 - seed % 2]
    _, found = follow(square(right.values()), square(right))
    assert found == ({} if "up" in swap else right)
