"""Files from other exporters, the palettised encoder, and a server."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlo.compare.probes import TRIALS, Probe
from hlo.compile.options import Tuning
from hlo.compile.prepare import prepare
from hlo.compile.weight_store import WeightStore
from hlo.formats.program import Weight
from hlo.formats.sources import open_program
from hlo.inspect.tuning import preview_tuning
from hlo.ir.error import relative_error
from hlo.run.executable import Executable
from hlo.run.model import load_model
from hloserve.model.kernels.cpu import instruction_sets
from tests.commands import server_process
from tests.hlo import encoders
from tests.hlo.compile.bundles import Case, outputs

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels")

# How many attention layers each has.
PUBLIC = {
    "resnet18_torchmlir": 0,
    "iree_mnist": 0,
    "llama_attn_prefill_sdy": 1,
    "searchless_chess_9m": 8,
    "clip_vision_vhlo_text": 12,
    "pt_bert": 12,
}


@pytest.mark.parametrize(
    "name", ["resnet18_torchmlir", "jax_resnet_50", "llama_attn_prefill_sdy", "searchless_chess_9m"]
)
def test_the_rewrites_cover_public_modules(shared, name):
    coverage = preview_tuning(open_program(shared / f"modules/{name}.mlir").function(), jax.devices()[0])
    assert coverage.tuned_share > 0.99
    assert sum(len(each.lines) for each in coverage.tuned if "attention" in each.what) == PUBLIC.get(name, 0)


@pytest.mark.slow
@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize("name", PUBLIC)
def test_public_modules_compute_the_same_tuned(shared, name, is_resident):
    function = open_program(shared / f"modules/{name}.mlir").function()
    lowered = function.lower(function.example())
    graph = prepare(lowered.module, lowered.sizes(function.example(), "cpu")).graph
    probes = zip(function.inputs, graph.arguments, strict=False)
    arrays = {slot.name: Probe(graph, each).draw(slot.name, TRIALS[4], slot.type) for slot, each in probes}
    expected = outputs(Executable(function, WeightStore(jax.devices()[0]))(arrays))
    if is_resident:  # All but the inputs with a batch and a length, or with pixels.
        fixed = {key: each for key, each in arrays.items() if each.dtype.kind != "i" and not is_data(each)}
        function = function.with_defaults({key: Weight.of(arrays.pop(key)) for key in fixed})
    result = Executable(function, WeightStore(jax.devices()[0]), Tuning())(arrays)
    assert result.tuning.tuned_share > 0.99, result.tuning
    is_coarse = any(each.dtype == jnp.bfloat16 for each in expected)
    for ours, theirs in zip(outputs(result), expected, strict=True):
        assert relative_error(ours, theirs, average=is_coarse) < (0.05 if is_coarse else 1e-4)


def is_data(array):
    return array.shape[-2:] in ((224, 224), (28, 1)) or (array.ndim == 3 and array.shape[1] > 1)


@pytest.mark.slow
def test_the_palettised_encoder_keeps_two_bits_a_weight_for_all_its_lengths(tmp_path):
    indices = encoders.random_indices(layers=2)
    (file := tmp_path / "encoder.mlir").write_text(encoders.palettised_module(indices))
    model = load_model(open_program(file), jax.devices()[0], tuning=Tuning())
    ids = np.random.default_rng(0).standard_normal((1, 40, encoders.WIDTH)).astype(np.float16)
    result = model({"input_0": ids})
    assert result.tuning.tuned_share > 0.98
    assert relative_error(outputs(result)[0], encoders.reference(indices, ids)) < 5e-3
    assert 8 * model.executables[0].store.nbytes < 2.3 * sum(each.size for each in indices.values())


@pytest.mark.slow
def test_a_server_batches_quantises_and_starts_from_the_cache(tmp_path):
    case = Case(tmp_path / "layer", lambda w, x: jax.nn.gelu(x(4, 64) @ w(64, 64)))
    body = {
        "inputs": [{"name": "input_0", "datatype": "FP32", "shape": [1, 64], "data": case.inputs["x000"][2].tolist()}]
    }
    answers = []
    for is_first in (True, False):
        with server_process(case.path, "--batch-axis", 0, "--quant", "q8_0") as server, server.client() as client:
            row = client.post("/v2/models/layer/infer", json=body).json()["outputs"][0]["data"]
            assert 1e-3 < relative_error(row, case.expected()[0][2], average=True) < 0.03
            assert "--quant q8_0 causes an error of" in server.log.read_text()
            assert ("Verifying" in server.log.read_text()) == is_first
            answers.append((row, client.get("/info").json(), client.post("/generate", json={"inputs": "a"}).text))
    assert json.dumps(answers[0]) == json.dumps(answers[1])


def test_a_server_of_modules_does_not_wait_for_flax():
    script = "import sys, server.cli.app, server.launch.http; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
