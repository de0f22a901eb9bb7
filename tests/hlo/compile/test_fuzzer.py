"""A few random graphs, and proof that the fuzzer sees a fault. `make fuzz` runs many more."""

import pytest

from hlo.ir.algebra.forms import Form
from hlo.ir.workarounds import WORKAROUNDS
from hloserve.model.kernels.cpu import instruction_sets
from tests.hlo.compile.fuzzer import layers
from tests.hlo.compile.fuzzer.judge import try_graph
from tests.hlo.test_workarounds import HAS_ALL_FAULTS


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    monkeypatch.setenv("HLOSERVE_CACHE", "")


def test_random_graphs_give_what_numpy_gives():
    outcomes = {seed: try_graph(seed) for seed in range(20)}
    assert not {seed: each.faults for seed, each in outcomes.items() if each.faults}
    assert sum(each.judged for each in outcomes.values()) > 0.8 * sum(each.values for each in outcomes.values())


@pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels")
def test_it_finds_a_tuner_that_swallows_guards(monkeypatch):
    monkeypatch.setattr(Form, "maximum", lambda self, other: other if other.number is None else self)
    assert any(try_graph(seed, [layers.norm]).faults for seed in range(40))


@pytest.mark.skipif(not HAS_ALL_FAULTS, reason="a newer XLA may be right by itself")
@pytest.mark.parametrize(
    ("name", "layer"),
    [("nested slices", layers.nested_windows), ("atan2 of zeros", layers.angle), ("merged constants", layers.rounding)],
)
def test_it_finds_a_fault_of_xla(monkeypatch, name, layer):
    monkeypatch.delitem(WORKAROUNDS, name)
    assert any(try_graph(seed, [layer]).faults for seed in range(40))
