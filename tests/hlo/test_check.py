"""`check` finds the backend that is out of line, and reduces its fault to a script that needs no hloserve."""

import inspect
import json
import os
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlo.check import backends
from hloserve.model.errors import InputError
from tests.commands import hloserve
from tests.hlo.test_workarounds import HAS_ALL_FAULTS

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def with_a_nan(x):
    x[3, 17] = np.nan
    return x


def nested_windows(x, i, j):
    return lax.dynamic_slice(lax.dynamic_slice(x, [i], [6]), [j], [3])


# Each has a function that XLA gets wrong, its inputs, and the operation that shows it first.
FAULTS = {
    "nested_windows": (nested_windows, [normal(12), np.int32(2), np.int32(5)], "dynamic_slice"),
    "row_maximum": (lambda x: x.max(1), [with_a_nan(normal(64, 4096))], "reduce"),
    "rank_7_sum": (lambda a, b: (a * b).sum(3), [normal(2, 1, 3, 2, 8, 8, 8) for _ in range(2)], "reduce"),
    "squares": (jax.vmap(lambda p, m: jnp.sum((m @ p) ** 2), (0, None)), [normal(40000, 3), normal(3, 3)], "reduce"),
}


def write(folder, function, inputs, padding=0):
    """Saves the function between two chains of smooth operations, and gives the arguments for `check`."""

    def chain(x):
        for _ in range(padding // 4):
            x = x + jnp.sin(x) / (200 + jnp.cos(x))
        return x

    def buried(first, *others):
        return chain(function(chain(first), *others) / 100)

    (folder / "m.mlir").write_text(jax.jit(buried).lower(*inputs).as_text())
    np.savez(folder / "in.npz", **{f"input_{index}": each for index, each in enumerate(inputs)})
    return "check", folder / "m.mlir", "--inputs", folder / "in.npz"


def test_every_backend_agrees_on_a_layer(tmp_path):
    arguments = write(tmp_path, lambda x, w: jax.nn.softmax(x @ w), [normal(4, 8), normal(8, 8)])
    result = hloserve(*arguments[:2], "--json")
    statuses = {each["name"]: each["status"] for each in json.loads(result.stdout)["backends"]}
    assert (result.exit_code, statuses) == (0, dict.fromkeys(["tuned", "xla:cpu", "iree"], "ok"))
    with pytest.raises(InputError, match="no backend named xla here, but tuned"):
        hloserve(*arguments, "--backend", "xla")
    with pytest.raises(InputError, match="will not be overwritten"):
        hloserve(*arguments, "--reduce", tmp_path)


@pytest.mark.skipif(not HAS_ALL_FAULTS, reason="a newer XLA may be right by itself")
@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_a_buried_fault_of_xla_is_reduced(tmp_path, name):
    function, inputs, operation = FAULTS[name]
    arguments = *write(tmp_path, function, inputs, padding=144), "--backend", "xla:cpu", "--json"
    assert hloserve(*arguments).exit_code == 0
    result = hloserve(*arguments, "--no-workarounds", "--reduce", tmp_path / "out")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["backends"][0]["first_operation"]["operation"]) == (1, operation)
    assert report["reduced"]["operations"] <= 10 < 500 <= report["reduced"]["operations_before"]
    script = tmp_path / "out/reproduce.py"
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "import hlo" not in script.read_text()
    assert ended.returncode < 0 or "Not equal to tolerance" in ended.stderr, ended.stderr


def test_a_crash_and_a_run_without_an_end_are_results():
    assert backends._isolated(signal.raise_signal, [signal.SIGKILL], 60).crash == "it died of SIGKILL"
    assert backends._isolated(time.sleep, [60], 0.2).crash == "it had not ended after 0.2 s"


@pytest.mark.skipif(not HAS_ALL_FAULTS, reason="a newer XLA may be right by itself")
def test_diff_names_the_pass_that_changes_a_result(tmp_path):
    *_, case = write(tmp_path, *FAULTS["nested_windows"][:2])
    script = f"import sys, jax, numpy\nfrom jax import lax\n{inspect.getsource(nested_windows)}"
    script += "jax.jit(nested_windows)(*numpy.load(sys.argv[1]).values()); jax.jit(lax.sin)(1.0)"
    flags = {"XLA_FLAGS": f"--xla_dump_to={tmp_path / 'dumps'} --xla_dump_hlo_pass_re=.*"}
    subprocess.run([sys.executable, "-c", script, case], env=os.environ | flags, check=True)
    modules = json.loads(hloserve("inspect", tmp_path / "dumps", "--json").stdout)["modules"]
    assert [name.partition(".")[2] for name in modules] == ["jit_nested_windows", "jit_sin"]
    result = hloserve("diff", tmp_path / "dumps", "--module", "nested", "--inputs", case, "--json")
    assert (result.exit_code, json.loads(result.stdout)["passes"]) == (1, ["algsimp"])
    assert [hloserve("diff", tmp_path / "dumps", "--module", each).exit_code for each in ("sin", "cos")] == [0, 2]
