"""`hloserve run` with --expect, --trace and --json."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from hlo.run.executable import Executable
from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import instruction_sets
from tests.commands import hloserve

X = np.float32([[1, -2, 3], [0.5, 100, -1]])
MASK = np.float32([[0, -np.inf, 0], [0, 0, -np.inf]])


@pytest.fixture
def run(tmp_path):
    def run(function, *options, x=X, dialect="stablehlo"):
        (tmp_path / "m").write_text(text := jax.jit(function).lower(x).as_text(dialect))
        np.savez(tmp_path / "in.npz", input_0=x)
        return hloserve("run", tmp_path / "m", "--inputs", tmp_path / "in.npz", *options), text.split("\n")

    return run


def test_expect(run, tmp_path):
    def check(*options, **expected):
        np.savez(tmp_path / "case.npz", input_0=X, **expected)
        result, _ = run(
            lambda x: (jax.nn.softmax(x), x.argmax(1)), "--expect", tmp_path / "case.npz", "--json", *options
        )
        return result.exit_code, [each.get("error") for each in json.loads(result.stdout)["outputs"]]

    softmax = torch.tensor(X).softmax(-1).numpy()
    assert check(output_0=softmax, output_1=[2, 1]) == (0, [pytest.approx(0, abs=1e-6), 0])
    assert check(output_0=softmax + 0.01)[0] == 1
    assert check("--atol", 0.02, output_0=softmax + 0.01)[0] == 0
    assert check(output_1=[2, 0])[0] == 1
    assert check(output_0=softmax.T) == (1, [1e308, None])
    for arrays, message in (({}, "holds no output"), ({"logits": softmax}, "no output named logits")):
        with pytest.raises(InputError, match=message):
            check(**arrays)


CASES = {
    "a root of a negative number": (lambda x: jnp.tanh(jnp.sqrt(x) @ X.T), "sqrt"),
    "an overflow that becomes NaN later": (lambda x: jnp.exp(x) / jnp.exp(x).sum(), "exponential"),
    "beside a mask": (lambda x: jax.nn.softmax(MASK + jnp.log(x + 0.5)), "log"),
    "a row that is all masked": (lambda x: jax.nn.softmax(x + MASK.min()), "subtract"),
    "after one that is selected away": (lambda x: jnp.where(x > 0, jnp.log(x), 0) + jax.lax.rsqrt(x), "rsqrt"),
    "in a loop": (lambda x: jax.lax.fori_loop(0, 4, lambda _, x: jnp.log1p(x) - 1, jnp.abs(x)), "log_plus_one"),
    "a mask": (lambda x: jax.nn.softmax(x + MASK), None),
    "a mask in the output": (lambda x: x + MASK, None),
    "only where it is selected away": (lambda x: jnp.where(x > 0, jnp.log(x), -np.inf), None),
}


@pytest.mark.parametrize("name", CASES)
def test_trace(run, name):
    function, operation = CASES[name]
    result, lines = run(function, "--trace", "--json")
    found = json.loads(result.stdout)["first_nonfinite"]
    assert (result.exit_code, found and found["operation"]) == (0, operation)
    assert not found or f"stablehlo.{operation} " in lines[found["line"] - 1]
    assert ("--trace" in run(function)[0].stderr) == bool(operation)


@pytest.mark.parametrize(
    ("function", "spoil", "expected"),
    [
        (jnp.tanh, np.sqrt, "output_0 has 2 NaN or infinities that the module does not make"),
        (jnp.sqrt, np.nan_to_num, "output_0 lacks 2 NaN or infinities that the module makes"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_that_only_one_side_makes_is_blamed_on_the_program(run, monkeypatch, function, spoil, expected):
    def faulty(executable, arrays, right=Executable.__call__):
        result = right(executable, arrays)
        return result._replace(outputs={name: spoil(np.asarray(each)) for name, each in result.outputs.items()})

    assert json.loads(run(function, "--trace", "--json")[0].stdout)["disagreements"] == []
    monkeypatch.setattr(Executable, "__call__", faulty)
    text = run(function, "--trace")[0].stdout
    assert "The program that ran disagrees with the module" in text
    assert expected in text
    assert "No operation" not in text


def test_a_trace_is_compared_with_the_program_that_runs_without_it(run):
    result, _ = run(lambda x: jax.nn.softmax(x @ X.T), "--trace", "--json")
    assert json.loads(result.stdout)["tuning"]["is_tuned"] == bool(instruction_sets())


def test_an_input_that_is_nan_already(run):
    assert "input_0 holds 1 NaN" in run(jnp.tanh, "--trace", x=np.float32([1, np.nan]))[0].stdout


def test_a_trace_cites_the_line_of_hlo(run):
    result, lines = run(lambda x: jnp.sqrt(x) + 1, "--trace", "--json", dialect="hlo")
    assert " sqrt(" in lines[json.loads(result.stdout)["first_nonfinite"]["line"] - 1]


def test_saving_a_line(run, tmp_path):
    def function(x):
        return jnp.tanh(x).sum()

    line = next(number for number, text in enumerate(run(function)[1], 1) if "tanh" in text)
    run(function, "--save-line", line, "--output", tmp_path / "out.npz")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")[f"line_{line}"], np.tanh(X), rtol=1e-6)
    with pytest.raises(InputError, match="line 99 has no operation"):
        run(function, "--save-line", 99, "--output", tmp_path / "out.npz")
