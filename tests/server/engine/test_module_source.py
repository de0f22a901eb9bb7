"""An engine on a module: it gives the module's own tokens, and its context ends where the module's evidence does."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from tokenizers import Tokenizer, models

from hlo.verify.source import open_source
from hloserve.model.errors import InputError
from server import Engine
from tests.commands import hloserve
from tests.hlo.exporters import twisted

PROMPT = [5, 7, *range(100, 130)]
CLIPPED = {"normed": lambda x: x.clip(-2, 2)}


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """A plain Llama that takes 5 tokens."""
    return twisted.export(tmp_path_factory.mktemp("short") / "model.jax")


def tokenizer_with_config(folder, **config):
    Tokenizer(models.WordLevel({f"t{id}": id for id in range(twisted.VOCABULARY)})).save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(twisted.CONFIG | {"max_position_embeddings": 64} | config))
    return folder


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda ids: jnp.eye(7)[ids] + jnp.eye(7)[ids[:, -1:]], "not a causal language model"),
        (lambda ids: jnp.ones((50, 8))[ids], "are not their logits"),
    ],
)
def test_a_module_that_is_no_causal_language_model_is_refused(function, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        Engine(twisted.save(tmp_path / "model.jax", function, np.zeros((1, 6), np.int32)))


@pytest.mark.slow
def test_inputs_are_told_apart_by_their_uses_in_any_order(tmp_path):
    def function(is_padding, at, ids):
        twists = {"seen": lambda x: x & ~is_padding[:, None, None], "positions": lambda x: at[0]}
        return twisted.forward(twisted.weights(), ids, **twists, **CLIPPED)

    ids = np.zeros((1, 40), np.int32)
    with Engine(twisted.save(tmp_path / "model.jax", lambda *x: function(*x), ids.astype(bool), ids, ids)) as engine:
        assert engine.generate(PROMPT).token_ids == twisted.greedy(PROMPT, 8, **CLIPPED)


def test_an_option_of_the_tuned_path_is_not_ignored(tmp_path):
    path = twisted.export(tmp_path / "model.jax", (1, 6), embedded=lambda x: jnp.roll(x, 1, 1).at[:, 0].set(0))
    with pytest.raises(InputError, match="are for a model that the engine runs a token at a time"):
        Engine(path, kv_cache="q8_0")


def test_the_default_context_ends_at_the_modules_length(short):
    assert open_source(short).spec.max_positions == 5


@pytest.mark.parametrize(("config", "context"), [({}, 64), ({"rope_theta": 500}, 5), ({"num_hidden_layers": 2}, 5)])
def test_the_tokenizers_config_gives_the_context_only_if_it_agrees(config, context, short, tmp_path):
    assert open_source(short, tokenizer=tokenizer_with_config(tmp_path, **config)).spec.max_positions == context


def test_max_context_overrides_the_module_and_its_config(short, tmp_path):
    options = "--tokenizer", tokenizer_with_config(tmp_path), "--max-context", 100, "--dtype", "float32"
    result = hloserve("generate", short, *options, "--prompt", "t5", "--max-new-tokens", 70)
    assert result.stdout.strip() == "".join(f"t{id}" for id in twisted.greedy([5], 70))
