"""`hloserve doctor`, with fewer formats and a small model unless a test is slow."""

import json
import signal
import time
from functools import partial

import pytest

from hloserve.model.kernels import cpu
from hloserve.model.spec import plain_decoder
from hloserve.model.weights.formats import FORMATS
from server.doctor import examine, kernels, speed
from server.doctor.isolation import run_isolated
from server.engine.startup import start as startup
from tests.commands import hloserve

pytestmark = pytest.mark.skipif(not cpu.instruction_sets(), reason="needs the CPU kernels")


@pytest.fixture
def quickly(monkeypatch):
    small = plain_decoder(layers=1, hidden_size=64, heads=2, kv_heads=1, head_dim=32, ffn_size=64, vocab_size=50)
    cases, kept = kernels._cases, {("products", "q4_0"), ("experts", "q4_0")}
    monkeypatch.setattr(kernels, "_cases", lambda *given: [case for case in cases(*given) if case[:2] in kept])
    monkeypatch.setattr(speed, "_sample_model", lambda *_, **__: small)
    monkeypatch.setattr(speed, "_SUMMED_BYTES", 2**20)
    monkeypatch.setattr(examine, "_TIMED_FORMATS", ["q4_0"])


def doctor(*options):
    result = hloserve("doctor", "--json", *options)
    record = json.loads(result.stdout)
    assert result.exit_code == (0 if record["ok"] else 1)
    assert record["ok"] == (not record["problems"])
    return record


def test_a_working_machine_is_described(quickly):
    record = doctor("--device", "cpu", "--threads", 1)
    assert record["ok"]
    assert {"python", "hloserve", "jax", "jaxlib"} <= set(record["versions"])
    assert [device["name"] for device in record["devices"]] == ["cpu"]
    assert record["kernels"] == f"{cpu.instruction_sets()[0]} kernels on 1 thread"
    assert [0 < check["error"] < 0.05 for check in record["checks"]] == [True, True]
    assert [each["format"] for each in record["speeds"] if each["decode_tokens_per_second"] > 0] == ["q4_0"]
    assert record["bandwidth"] > 0


def test_a_wrong_kernel_is_named_and_the_exit_status_is_1(quickly, monkeypatch):
    right = cpu._CpuLinear.gated
    monkeypatch.setattr(cpu._CpuLinear, "gated", lambda *arguments: 1.1 * right(*arguments))
    result = hloserve("doctor", "--device", "cpu")
    assert result.exit_code == 1
    assert "products   FAILED  1e-01  q4_0" in result.stdout
    assert "experts    ok" in result.stdout
    assert "Problem: the kernel for products in q4_0 differs from plain XLA by 0." in result.stdout
    assert "Nothing is wrong" not in result.stdout


def test_a_kernel_that_crashes_or_gives_nan_fails_in_valid_json(quickly, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no such instruction\nand a long trace")

    monkeypatch.setattr(cpu._CpuLinear, "routed", refuse)
    monkeypatch.setattr(cpu._CpuLinear, "normalise", lambda self, x, *_: x * float("nan"))
    record = doctor("--device", "cpu")
    assert [(check["passed"], check["error"]) for check in record["checks"]] == [(False, 1e308), (False, None)]
    assert record["problems"][1] == "the kernel for experts in q4_0 fails on this device (no such instruction)"


def test_a_missing_device_unbuilt_kernels_and_an_unused_gpu_are_problems(quickly, monkeypatch, tmp_path):
    assert "no tpu device was found" in doctor("--device", "tpu")["problems"][0]
    monkeypatch.setattr(startup, "instruction_sets", tuple)
    monkeypatch.setattr(examine, "_NVIDIA_DRIVER", tmp_path)
    unused, unbuilt = doctor()["problems"]
    assert "`cuda` or `cuda13` extra" in unused
    assert "C++ compiler" in unbuilt


def test_kernels_that_cannot_be_loaded_are_a_problem(monkeypatch):
    monkeypatch.setenv("HLOSERVE_INSTRUCTION_SET", "mmx")
    (problem,) = doctor("--device", "cpu")["problems"]
    assert problem.startswith("loading the kernels failed: HLOSERVE_INSTRUCTION_SET is 'mmx'")


def crash(*_):
    signal.raise_signal(signal.SIGKILL)


def test_a_part_that_hangs_is_stopped():
    with pytest.raises(ChildProcessError, match="did not end within 1 s"):
        run_isolated(partial(time.sleep, 60), 1)


@pytest.mark.slow
def test_the_full_examination_goes_on_after_a_crash_and_writes_its_report(monkeypatch, tmp_path):
    first, *others = examine._parts(is_full=True)
    monkeypatch.setattr(examine, "_parts", lambda **_: [first, examine.Part("a bad kernel", crash), *others])
    result = hloserve("doctor", "--full", "--device", "cpu", "--report", tmp_path / "report.json")
    record = json.loads((tmp_path / "report.json").read_text())
    assert (result.exit_code, record["problems"]) == (1, ["a bad kernel crashed: Killed"])
    assert [each["passed"] for each in record["comparisons"]] == [True] * 3
    loads = [(each["format"], each["streams"]) for each in record["speeds"] if each["profile"]]
    assert loads == [(format, streams) for format in ("bfloat16", "q4_0") for streams in (1, 64)]


@pytest.mark.slow
def test_the_whole_examination_passes_here():
    record = doctor("--device", "cpu")
    assert record["ok"]
    assert {check["kernel"] for check in record["checks"]} == {"attention", "products", "experts", "encoder"}
    assert [check["format"] for check in record["checks"] if check["kernel"] == "products"] == list(FORMATS)
    assert [each["format"] for each in record["speeds"]] == ["bfloat16", "q4_0"]
