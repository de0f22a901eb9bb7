"""Every family as llama.cpp's own converter writes it, against transformers."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest

from hloserve.checkpoints.sources import open_checkpoint
from tests import models
from tests.checkpoints.test_gguf import YARN, YARN_OPTIONS, llama_cpp_source, save_as_gguf_allows
from tests.families import FAMILIES, PROMPT

pytestmark = pytest.mark.slow

# Runs the converter on each list of arguments. It knows only real vocabularies, so that step is left out.
CONVERT = """
import json, sys
source, runs = sys.argv[1:]
sys.path.insert(0, source)
import convert_hf_to_gguf, conversion.base as base
base.TextModel.prepare_metadata = base.ModelBase.prepare_metadata
for sys.argv[1:] in json.loads(runs):
    convert_hf_to_gguf.main()
"""

PLAIN = {"rope_type": "default", "rope_theta": 1e4}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
USUAL = [PLAIN, LINEAR, YARN, *(YARN | options for options in YARN_OPTIONS)]
# The scalings that the converter keeps, where they are not the usual ones.
ROPES = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "smollm3"), (*USUAL, LLAMA3)),
    **dict.fromkeys(("gemma", "gemma2"), (PLAIN,)),
    "gemma3_text": [{"full_attention": rope, "sliding_attention": PLAIN | {"rope_theta": 80.0}} for rope in USUAL[:4]],
    "phi3": [
        PLAIN,
        {"rope_type": "longrope", "short_factor": [2] * 8, "long_factor": [5] * 8},
        {"rope_type": "longrope", "short_factor": [1, 2, 3, 4], "long_factor": [5] * 4, "partial_rotary_factor": 0.5},
    ],
}
SIZES = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
# The converter keeps fewer options than the format can hold, so these are as it assumes them.
ASSUMED = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "layer_types": None},
    "qwen3": {"use_sliding_window": False},
    "qwen3_moe": {"use_sliding_window": False, "mlp_only_layers": [], "decoder_sparse_step": 1},
    "smollm3": {"use_sliding_window": False, "sliding_window": None},
    "olmoe": {"clip_qkv": None, "rms_norm_eps": 1e-5},
    "gemma": {"tie_word_embeddings": True},
    "gemma2": {"tie_word_embeddings": True, "layer_types": None},
    "gemma3_text": {"num_hidden_layers": 7, "sliding_window_pattern": 6, "layer_types": None},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_with_each_rope_and_each_layout(kind, tmp_path):
    source, runs, references = llama_cpp_source(), [], {}
    for seed, rope in enumerate(ROPES.get(kind, USUAL)):
        settings = SIZES | ASSUMED.get(kind, {}) | {"seed": seed, "rope_parameters": copy.deepcopy(rope)}
        saved = save_as_gguf_allows(tmp_path / str(seed), kind, **settings)
        for options in [[], ["--fuse-qkv"]] if seed == 0 else [[]]:
            references[path := tmp_path / f"{seed}{''.join(options)}.gguf"] = saved
            runs.append([str(saved.folder), "--outtype", "f32", "--outfile", str(path), *options])
    subprocess.run([sys.executable, "-c", CONVERT, source, json.dumps(runs)], check=True)
    for path, saved in references.items():
        actual = models.dense_logits(open_checkpoint(path), PROMPT)
        np.testing.assert_allclose(actual, saved.logits(PROMPT), rtol=0, atol=1e-3, err_msg=path.name)
