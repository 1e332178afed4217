"""The public base of adapters, with no framework."""

import inspect
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import savegame
from savegame.integrations import Adapter, all_but, gaps_in, require, rest_of
from savegame.listeners import File, pattern_in


class Agent:
    def __init__(self, label="first"):
        self.weights, self.updates, self.label = np.zeros(3), 0, label
        self.lock, self.act = threading.Lock(), lambda: None


def trained(directory, agent, item):
    adapter = Adapter(directory)
    adapter.open({"agent": item})
    agent.weights, agent.updates, agent.trace = agent.weights + 1, 4, [1]
    adapter.save(4)
    adapter.close()


def test_importing_the_base_imports_no_framework():
    code = "import sys, savegame.integrations; assert not {'torch', 'gymnasium', 'jax'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_all_but_restores_the_other_attributes_and_those_that_training_added(tmp_path):
    agent = Agent()
    trained(tmp_path, agent, all_but(agent, "label"))
    agent, adapter = Agent("second"), Adapter(tmp_path)
    assert adapter.open({"agent": all_but(agent, "label")}) == 4
    adapter.close()
    assert (agent.weights.sum(), agent.updates, agent.trace, agent.label) == (3, 4, [1], "second")
    assert adapter.resumed.exact and adapter.restored("agent")


def test_all_but_names_what_it_cannot_save_and_where_leaves_it_out(tmp_path):
    for name, where, exact in (("all", None, False), ("some", lambda name, value: name != "rows", True)):
        for _ in range(2):
            agent, adapter = Agent(), Adapter(tmp_path / name)
            agent.rows = os.walk(".")
            adapter.save(adapter.open({"agent": all_but(agent, where=where)}) + 1)
            adapter.close()
        assert adapter.resumed.exact == adapter.restored("agent") == exact
        assert exact or "agent.rows" in adapter.resumed.inexact[0]


def test_all_but_refuses_an_array_that_was_not_saved_and_keeps_a_new_setting(tmp_path):
    agent = Agent()
    trained(tmp_path, agent, all_but(agent))
    agent, adapter = Agent(), Adapter(tmp_path)
    agent.gamma, agent.table = 0.9, np.ones(2)
    with pytest.raises(savegame.StateMismatchError, match=r"agent\.table") as caught:
        adapter.open({"agent": all_but(agent)})
    assert "gamma" not in str(caught.value) and not adapter.is_open


def test_rest_of_restores_what_training_changed_and_leaves_edited_settings(tmp_path):
    def build(label, layers):
        agent = Agent(label)
        agent.layers, agent.scores, agent.fixed = layers, [], np.random.default_rng().random(2)
        return agent, rest_of(agent)

    first, item = build("first", [8])
    first.scores.append(3)
    trained(tmp_path, first, item)
    for _ in range(2):
        (agent, item), adapter = build("second", [16]), Adapter(tmp_path)
        scores = agent.scores
        adapter.save(adapter.open({"agent": item}) + 1)
        adapter.close()
        assert (agent.weights.sum(), agent.updates, agent.trace, agent.scores) == (3, 4, [1], [3])
        assert (agent.label, agent.layers) == ("second", [16]) and np.array_equal(agent.fixed, first.fixed)
        assert adapter.resumed.exact and agent.scores is scores


def test_gaps_in_names_what_would_be_lost():
    agent = Agent()
    assert gaps_in(all_but(agent), "agent") == []
    agent.rows = os.walk(".")
    assert [gap.split()[0] for gap in gaps_in(all_but(agent), "agent")] == ["agent.rows"]


def test_a_run_is_set_aside_and_a_file_listener_writes_any_format(tmp_path):
    folder = tmp_path / "{odd}"
    text = File(pattern_in(folder, "{step}.txt"), lambda saved, file: file.write(saved.load("agent.label").encode()))
    adapter = Adapter(folder / "run", listeners=[text])
    assert adapter.checkpoints() == [] and adapter.set_aside() is None
    adapter.save(adapter.open({"agent": Agent()}) + 4)
    adapter.close()
    assert (folder / "4.txt").read_text() == "first"
    assert savegame.Run(adapter.set_aside()).latest.step == 4 and adapter.checkpoints() == []


def test_it_takes_every_option_of_checkpointer_and_resume_and_no_other(tmp_path):
    for function in (savegame.Checkpointer, savegame.Checkpointer.resume):
        found = inspect.signature(function).parameters.values()
        adapter = Adapter(tmp_path, **{one.name: one.default for one in found if one.kind is one.KEYWORD_ONLY})
        assert adapter.open({"agent": Agent()}) == 0
        adapter.close()
    with pytest.raises(TypeError, match="Did you mean 'keep_last'"):
        Adapter(tmp_path, keep_lats=1)
    with pytest.raises(savegame.CheckpointNotFoundError):
        Adapter(tmp_path, required=True).open({"agent": Agent()})


def test_the_users_options_win_and_listeners_add_up(tmp_path):
    heard = []

    class Listener:
        def committed(self, checkpoint):
            heard.append(checkpoint.step)

    adapter = Adapter(tmp_path, {"own": {"lesson": 1}}, every=2, listeners=[Listener()])
    adapter.open({"agent": Agent()}, every=1, listeners=[Listener()])
    assert [adapter.step(step) for step in (1, 2)] == [False, True]
    adapter.close()
    assert heard == [2, 2] and {"own", "agent"} <= set(savegame.Run(tmp_path).latest.items)


def test_at_step_restores_nothing_and_an_error_closes_the_run(tmp_path):
    agent = Agent()
    trained(tmp_path, agent, agent)
    agent.updates, adapter = 9, Adapter(tmp_path)
    assert adapter.open({"agent": agent}, at_step=9) == 9
    with pytest.raises(ZeroDivisionError), adapter.closed_on_error():
        adapter.save(9)
        raise ZeroDivisionError
    assert not adapter.is_open and savegame.Run(tmp_path).latest.load("agent.updates") == 9
    with pytest.raises(savegame.SavegameError, match="training has not begun, or is over"):
        adapter.step(10)


def test_require_names_the_version_and_what_is_missing():
    require(Agent(), "weights.shape", framework="numpy")
    with pytest.raises(savegame.SavegameError, match=rf"numpy {np.__version__}: Agent has no 'weights.rows'"):
        require(Agent(), "weights.rows", framework="numpy")
