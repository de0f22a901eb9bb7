"""Modules that take texts: JAX functions against JAX on each text alone, and exports against transformers."""

import logging
import shutil
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import hlo
from hloserve.model.errors import InputError
from server.encoders.texts import Truncation
from tests import encoders
from tests.encoders import SCRIPTS, add_modules, loaded, write_json
from tests.hlo.exporters import twisted
from tests.hlo.test_verify import some_slow

LENGTH, WIDTH, HEADS, VOCABULARY = 80, 32, 2, 300
RANDOM = np.random.default_rng(0)
TABLE, TYPES, PLACES, Q, K, V, HEAD = (
    jnp.asarray(RANDOM.normal(0, 0.3, shape), np.float32)
    for shape in [(VOCABULARY, WIDTH), (2, WIDTH), (LENGTH + 1, WIDTH), *[(WIDTH, WIDTH)] * 3, (WIDTH, 3)]
)
PAIRS = [("the fox", "x"), ("a", SCRIPTS[0]), (SCRIPTS[2], SCRIPTS[0] * 2), ("x", "")]


def states(ids, mask=None, types=0, seen=lambda q, k: True, bias=lambda q, k: 0, positions=None):
    at = jnp.arange(ids.shape[1])
    x = TABLE[ids] + TYPES[types] + PLACES[at if positions is None else positions]
    q, k, v = ((x @ each).reshape(*x.shape[:2], HEADS, -1) for each in (Q, K, V))
    scores = jnp.where(seen(at[:, None], at), jnp.einsum("bqhd,bkhd->bhqk", q, k) + bias(at[:, None], at), -1e9)
    if mask is not None:
        scores += (1 - mask[:, None, None]) * -1e9
    return jax.nn.standardize(x + jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape))


def masked_mean(ids, mask, types):
    return (states(ids, mask, types) * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)


def padded_by_id(ids):
    mask = ids != 0
    return jnp.einsum("bl,bld->bd", mask.astype("f4"), states(ids, mask, positions=jnp.cumsum(mask, 1) * mask))


def mean_over_padding(ids, mask):
    return states(ids, mask).mean(1)


# A function with its number of inputs, and the shape of each.
FIXED, OPEN = (2, LENGTH), "batch, length"
PACKED = {
    "masked mean": (masked_mean, 3, FIXED),
    "masked mean, open": (masked_mean, 3, OPEN),
    "states": (lambda ids, mask: states(ids, mask, seen=lambda q, k: abs(q - k) < 9), 2, FIXED),
    "first token": (lambda ids, mask: jnp.tanh(states(ids, mask)[:, 0]) @ HEAD, 2, FIXED),
    "last real token": (lambda ids, mask: states(ids, mask)[jnp.arange(len(ids)), mask.sum(1) - 1], 2, (1, LENGTH)),
    "masked maximum": (lambda ids, mask: jnp.where(mask[..., None], states(ids, mask), -1e9).max(1), 2, FIXED),
    "padded by id": (padded_by_id, 1, FIXED),
    "mean": (lambda ids: states(ids, bias=lambda q, k: jnp.sin(q - k)).mean(1), 1, OPEN),
    "last token": (lambda ids: states(ids, seen=lambda q, k: k <= q)[:, -1], 1, OPEN),
    "irregular mask": (lambda ids: states(ids, seen=lambda q, k: (q // 8 == k // 8) | (k == 0)), 1, OPEN),
    "highest id": (lambda ids: states(ids)[jnp.arange(ids.shape[0]), ids.argmax(1)], 1, OPEN),
}
WHOLE = {
    "mean over the padding": (mean_over_padding, 2, FIXED),
    "attention to the padding": (lambda ids: states(ids)[:, 0], 1, FIXED),
    "last of the padding": (lambda ids, mask: states(ids, mask)[:, -1], 2, FIXED),
    "padding seen at one length": (lambda ids, mask: states(ids, mask | (mask.sum() == 62)), 2, (1, LENGTH)),
    "bias by the length": (lambda ids: states(ids, bias=lambda q, k: (q - k) / ids.shape[1]), 1, OPEN),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("tokenizer"), encoders.tokenizer_of("bert")
    made.model_max_length = LENGTH
    made.save_pretrained(folder)
    return folder


def alone(function, count, shape, encoding):
    """JAX's own result for one text, with the mean of any states."""
    rows = np.concatenate([encoding.input_ids, encoding.attention_mask, encoding.token_type_ids], dtype=np.int32)
    length = rows.shape[1]
    if shape != OPEN:
        rows = np.pad(rows, [(0, 0), (0, LENGTH - length)])
    (result,) = np.asarray(function(*jnp.asarray(rows[:count, None])))
    return result if result.ndim == 1 else result[:length].mean(0)


@pytest.mark.parametrize("name", some_slow(PACKED | WHOLE, quick=["masked mean"]))
def test_a_module_gives_each_text_what_jax_does_alone(name, tokenizer, tmp_path):
    function, count, shape = (PACKED | WHOLE)[name]
    type = twisted.tokens_of(shape, [f"length <= {LENGTH}"] if shape == OPEN else ())
    with loaded(twisted.save(tmp_path / "model.jax", function, *[type] * count), tokenizer=str(tokenizer)) as service:
        (encoder,) = service.encoders.values()
        texts = encoder.reader.from_pairs(PAIRS, Truncation())
        together = encoder.loop.submit(texts).result()
        (last,) = encoder.loop.submit(texts[-1:]).result()
    reference = transformers.AutoTokenizer.from_pretrained(tokenizer)
    expected = [alone(function, count, shape, reference([a], [b], truncation=True)) for a, b in PAIRS]
    assert (encoder.kernels == "the module itself") == (name in WHOLE)
    np.testing.assert_allclose(together, expected, atol=1e-4)
    np.testing.assert_array_equal(last, together[-1])


def test_a_module_without_a_mask_is_padded_with_its_tokenizers_pad_token(tmp_path):
    reference = encoders.tokenizer_of("roberta")
    reference.save_pretrained(tmp_path / "tokenizer")
    path = twisted.save(tmp_path / "model.jax", lambda ids: TABLE[ids].mean(1), twisted.tokens_of((1, 8)))
    with loaded(path, tokenizer=str(tmp_path / "tokenizer")) as service:
        (encoder,) = service.encoders.values()
        (vector,) = encoder.loop.submit(encoder.reader.from_strings(["a"], None, None)).result()
    ids = reference.encode("a", padding="max_length", max_length=8)
    assert ids[-1] == reference.pad_token_id != 0
    np.testing.assert_allclose(vector, np.asarray(TABLE)[ids].mean(0), atol=1e-6)


def test_a_module_with_a_stage_that_is_not_implemented_is_refused(tokenizer, tmp_path):
    folder = shutil.copytree(tokenizer, tmp_path / "tokenizer")
    add_modules(folder, Pooling={"pooling_mode": "mean"}, LSTM={})
    path = twisted.save(tmp_path / "model.jax", lambda ids: TABLE[ids], twisted.tokens_of((1, 8)))
    with pytest.raises(InputError, match="modules Transformer, Pooling, LSTM"), loaded(path, tokenizer=str(folder)):
        pass


@pytest.mark.slow
def test_a_text_with_the_token_that_a_module_takes_for_padding_is_refused(tokenizer, tmp_path):
    path = twisted.save(tmp_path / "model.jax", padded_by_id, twisted.tokens_of(FIXED))
    with loaded(path, tokenizer=str(tokenizer)) as service, pytest.raises(InputError, match="takes for padding"):
        service.encoders[str(path)].reader.from_strings(["a [PAD] b"], None, None)


@pytest.mark.slow
def test_a_step_that_differs_from_its_module_does_not_serve(tokenizer, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("hlo.compile.incremental.pooling._is_neutral", lambda *_: True)
    path = twisted.save(tmp_path / "model.jax", mean_over_padding, *[twisted.tokens_of(FIXED)] * 2)
    with caplog.at_level(logging.WARNING, "hloserve"), loaded(path, tokenizer=str(tokenizer)) as service:
        assert service.encoders[str(path)].kernels == "the module itself"
    assert "differs from it by" in caplog.text


@pytest.mark.slow
def test_a_saved_model_keeps_the_pooling_of_its_tokenizers_folder(tmp_path):
    saved = encoders.save_encoder(tmp_path / "source")
    add_modules(saved.folder, Pooling={"pooling_mode": "cls"})
    inputs = dict(saved.tokenizer(SCRIPTS[:2], padding=True, return_tensors="pt"))
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    hlo.save(saved.reference, inputs, tmp_path / "bundle", dynamic_axes=axes, tokenizer=saved.folder)
    with loaded(tmp_path / "bundle") as service:
        (encoder,) = service.encoders.values()
        vectors = encoder.loop.submit(encoder.reader.from_strings(SCRIPTS, None, None)).result()
    assert encoder.kernels != "the module itself"
    np.testing.assert_allclose(vectors, [saved.states(text)[0] for text in SCRIPTS], atol=1e-4)


class Bag(torch.nn.Module):
    """No attention shows what its mask means, it has 16 positions, and it ends in a softmax."""

    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(VOCABULARY, 3), torch.nn.Embedding(16, 3)

    def forward(self, ids, padding_mask):
        kept = (~padding_mask)[..., None]
        return ((self.words(ids) * self.places(torch.arange(ids.shape[1])) * kept).sum(1) / 4).softmax(-1)


@pytest.mark.slow
def test_a_saved_module_keeps_pytorchs_mask_its_table_of_positions_and_its_softmax(tokenizer, tmp_path, serving):
    model, ids = Bag(), torch.tensor([transformers.AutoTokenizer.from_pretrained(tokenizer).encode("the fox")] * 2)
    axes = {name: {0: "batch", 1: "length"} for name in ("ids", "padding_mask")}
    hlo.save(model, (ids, ids == 0), tmp_path / "bundle", dynamic_axes=axes, tokenizer=tokenizer)
    with loaded(tmp_path / "bundle") as service, serving(service) as http:
        reply = http.post("/predict", json={"inputs": "the fox"}).json()
        assert "is 16 tokens" in http.post("/predict", json={"inputs": "a " * 15}).text
    expected = model(ids, ids == 0)[0].detach().sort(descending=True).values
    np.testing.assert_allclose([each["score"] for each in reply], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (lambda ids: jnp.pad(TABLE[ids], ((0, 0), (1, 0), (0, 0))), ["batch, length"], "gives 8 vectors for 7"),
        (lambda ids, lengths: TABLE[ids].sum(1) / lengths[:, None], [(1, LENGTH), (1,)], None),
    ],
)
def test_a_module_that_texts_do_not_fit_takes_none(function, shapes, reason, tokenizer, tmp_path):
    path = twisted.save(tmp_path / "model.jax", function, *map(twisted.tokens_of, shapes))
    with (
        pytest.raises(InputError, match=reason) if reason else nullcontext(),
        loaded(path, tokenizer=str(tokenizer)) as service,
    ):
        assert not service.encoders


ARCHITECTURES = {
    "mpnet": {},
    "distilbert": {"hidden_dim": 80},
    "modernbert": {"local_attention": 16, "pad_token_id": 0, "classifier_pooling": "mean"},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0},
}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), ARCHITECTURES.items())
def test_an_embedder_by_name_has_its_own_pooling(kind, settings, tmp_path, serving):
    saved = encoders.save_encoder(tmp_path, kind, **settings)
    mode = "lasttoken" if kind == "qwen3" else "mean"
    add_modules(tmp_path, Pooling={"pooling_mode": mode})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 90})
    texts = [*SCRIPTS, "a b" * 99]
    with loaded(tmp_path) as service, serving(service) as http:
        assert service.encoders[str(tmp_path)].kernels != "the module itself"
        reply = http.post("/v1/embeddings", json={"input": texts, "truncate": True}).json()
    each_text = [saved.states(text, truncation=True, max_length=90) for text in texts]
    expected = [each[-1] if mode == "lasttoken" else each.mean(0) for each in each_text]
    np.testing.assert_allclose([each["embedding"] for each in reply["data"]], expected, atol=1e-4)


@pytest.mark.parametrize("kind", some_slow(["bert", *ARCHITECTURES], quick=["bert"]))
def test_a_classifier_by_name_predicts_its_labels(kind, tmp_path, serving):
    labels = {"id2label": dict(enumerate(["no", "maybe", "yes"])), "num_labels": 3}
    saved = encoders.save_reranker(tmp_path, kind, **ARCHITECTURES.get(kind, {}) | labels)
    inputs = [[SCRIPTS[0]], ["the fox", SCRIPTS[2]], ["x"]]
    with loaded(tmp_path) as service, serving(service) as http:
        assert service.encoders[str(tmp_path)].kernels != "the module itself"
        predict = partial(http.post, "/predict")
        batch = predict(json={"inputs": inputs}).json()
        assert [predict(json={"inputs": each}).json() for each in (*inputs[:2], "x")] == batch
        raw = predict(json={"inputs": "x", "raw_scores": True}).json()
        for bad in ([], "", ["a", "b", "c"], [[]], ["a", ["b"]], "x " * 200):
            assert predict(json={"inputs": bad}).status_code in (400, 422)
        assert "text 2 is too long" in predict(json={"inputs": [["x"], ["a", "b"], ["a", "x " * 200]]}).text
        assert (
            "is for classifying"
            in http.post("/rerank", json={"query": "a", "texts": ["b"], "model": str(tmp_path)}).text
        )
    for reply, strings in zip([*batch, raw], [*inputs, ["x"]], strict=True):
        (logits,) = saved.run(*strings).logits
        scores = logits if reply is raw else logits.softmax(0)
        order = logits.argsort(descending=True).tolist()
        assert [each["label"] for each in reply] == [labels["id2label"][index] for index in order]
        np.testing.assert_allclose([each["score"] for each in reply], scores[order], atol=1e-4)


@pytest.mark.slow
def test_a_language_model_reranks_by_its_template_and_two_logits(tmp_path, serving):
    saved = encoders.save_encoder(tmp_path, "qwen3", transformers.AutoModelForCausalLM, **ARCHITECTURES["qwen3"])
    template = "{% for m in messages %}{{ m.role[0] }}: {{ m.content }} {% endfor %}[SEP] a"
    (tmp_path / "chat_template.jinja").write_text(template)
    add_modules(tmp_path, LogitScore={"true_token_id": 7, "false_token_id": 9})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 60, "modality_config": {"message": {}}})
    write_json(
        tmp_path / "config_sentence_transformers.json", {"prompts": {"own": "the"}, "default_prompt_name": "own"}
    )
    documents = [SCRIPTS[0], "x", "a b " * 99]
    with loaded(tmp_path) as service, serving(service) as http:
        reply = http.post("/rerank", json={"query": "fox", "texts": documents, "truncate": True, "raw_scores": True})
    for found in reply.json():
        ids = saved.tokenizer.encode(f"s: the q: fox d: {documents[found['index']]} [SEP] a", add_special_tokens=False)
        with torch.no_grad():
            logits = saved.reference(torch.tensor([ids[:-2][:58] + ids[-2:]])).logits[0, -1]
        assert found["score"] == pytest.approx((logits[7] - logits[9]).item(), abs=1e-4)
    assert len(reply.json()) == len(documents)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"])
def test_real_embedders_agree_with_transformers_in_every_script(source):
    reference, texts = encoders.from_pretrained(source), [*SCRIPTS, " ".join(SCRIPTS) * 2]
    with loaded(source) as service:
        encoder = service.encoders[source]
        vectors = encoder.loop.submit(encoder.reader.from_strings(texts, None, Truncation())).result()
    assert encoder.kernels != "the module itself"
    expected = [reference.states(text, truncation=True, max_length=encoder.max_length).mean(axis=0) for text in texts]
    np.testing.assert_allclose(vectors, expected, atol=1e-4)
