"""Encoder checkpoints: what is read, what is refused, and that they compute what transformers does."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from hloserve.checkpoints.sources import open_any_checkpoint, open_checkpoint
from hloserve.model.errors import InputError
from hloserve.model.pooling import pool
from server.encoders.runner import EncoderRunner
from server.encoders.texts import TextReader, Truncation
from tests import encoders
from tests.encoders import SCRIPTS, add_modules, edit_json, loaded, write_json


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return encoders.save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved.folder, tmp_path / "model")


def run(service, read):
    (encoder,) = service.encoders.values()
    return np.stack(encoder.loop.submit(read(encoder.reader)).result())


def token_ids(folder, strings=SCRIPTS, prompt_name=None, cut=None):
    texts = TextReader(open_any_checkpoint(folder)).from_strings(strings, prompt_name, cut)
    return [text.tokens.tolist() for text in texts]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
        ("roberta", {}),
        ("xlm-roberta", {"hidden_act": "relu"}),
    ],
)
def test_each_family_embeds_every_script_as_transformers_does(tmp_path, kind, settings):
    saved = encoders.save_encoder(tmp_path, kind, transformers.AutoModelForMaskedLM, **settings)
    saved = saved._replace(reference=saved.reference.base_model)
    with loaded(tmp_path) as service:
        vectors = run(service, lambda reader: reader.from_strings([*SCRIPTS, "a b" * 99], None, Truncation()))
    length = 100 if kind == "bert" else 98  # RoBERTa's first two positions belong to no token.
    expected = [saved.states(text, truncation=True, max_length=length).mean(axis=0) for text in [*SCRIPTS, "a b" * 99]]
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


def test_a_second_start_compiles_nothing_unless_the_model_differs(folder, monkeypatch):
    def embed():
        with loaded(folder) as service:
            return run(service, lambda reader: reader.from_strings(["the fox"], None, None))[0]

    first = embed()
    with monkeypatch.context() as patch:
        patch.delattr(EncoderRunner, "compile")
        np.testing.assert_array_equal(embed(), first)
    other = encoders.save_encoder(folder, layer_norm_eps=0.5)
    np.testing.assert_allclose(embed(), other.states("the fox").mean(axis=0), atol=1e-5)


def test_robertas_classifier_reranks_as_transformers_does(tmp_path):
    saved = encoders.save_reranker(tmp_path, "roberta")
    with loaded(tmp_path) as service:
        logits = run(service, lambda reader: reader.from_pairs([("the fox", each) for each in SCRIPTS], None))[:, 0]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), [saved.score("the fox", each) for each in SCRIPTS], atol=1e-5)


def test_pairs_are_cut_as_transformers_cuts_them(saved):
    reader = TextReader(open_any_checkpoint(saved.folder))
    for length in (10, 11):
        for first in range(1, 12):
            query, documents = "a " * first, ["b " * second for second in range(12)]
            expected = saved.tokenizer([query] * 12, documents, truncation=True, max_length=length)
            texts = reader.from_pairs([(query, each) for each in documents], Truncation(length))
            assert [text.tokens.tolist() for text in texts] == expected.input_ids
            assert [text.token_types.tolist() for text in texts] == expected.token_type_ids


def test_a_long_string_is_cut_as_if_all_of_it_had_been_tokenised(saved):
    strings = ["the fox " * 10_000 + "end", " " * 50_000 + "a b", "x" * 20_000 + " the dog"]
    for side in ("right", "left"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(saved.folder, truncation_side=side)
        expected = tokenizer(strings, truncation=True, max_length=100).input_ids
        assert token_ids(saved.folder, strings, cut=Truncation(keeps_end=side == "left")) == expected


@pytest.mark.parametrize(
    "settings", [{"do_lower_case": False}, {"strip_accents": False}, {"tokenize_chinese_chars": False}]
)
def test_the_tokenizers_settings_override_its_file(saved, folder, settings):
    edit_json(folder / "tokenizer_config.json", **settings)
    expected = transformers.AutoTokenizer.from_pretrained(folder)(SCRIPTS).input_ids
    assert token_ids(folder) == expected != saved.tokenizer(SCRIPTS).input_ids


def test_an_old_folder_with_vocab_txt_and_gamma_and_beta(saved, folder):
    (folder / "tokenizer.json").unlink()
    vocabulary = saved.tokenizer.get_vocab()
    (folder / "vocab.txt").write_text("\r\n".join(sorted(vocabulary, key=vocabulary.get)) + "\r\n", "utf-8-sig")
    tensors = load_file(folder / "model.safetensors") | {"embeddings.position_ids": np.arange(100)}
    old = {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): key for key in tensors}
    save_file({f"bert.{name}": tensors[key] for name, key in old.items()}, folder / "model.safetensors")
    assert token_ids(folder) == saved.tokenizer(SCRIPTS).input_ids
    gain = open_any_checkpoint(folder).tensors["layers.1.ffn_norm"].floats()
    np.testing.assert_array_equal(gain, tensors["encoder.layer.1.output.LayerNorm.weight"])


def test_prompts_length_and_case_come_from_sentence_transformers_files(saved, folder):
    edit_json(folder / "tokenizer_config.json", do_lower_case=False)
    add_modules(folder, Pooling={"pooling_mode": "mean", "include_prompt": False})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 9, "do_lower_case": True})
    prompts = {"query": "q: ", "passage": "the "}
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": "passage"})
    for name, prompt in [("query", "q: "), (None, "the "), ("document", "")]:
        expected = saved.tokenizer([f"{prompt}the quick fox"], truncation=True, max_length=9).input_ids
        assert token_ids(folder, ["The Quick fox"], name, Truncation()) == expected
    (text,) = TextReader(open_any_checkpoint(folder)).from_strings(["a"], "query", None)
    assert text.unpooled == len(["[CLS]", "q", ":"])


def test_pooling_modes_are_joined_and_passed_through_a_dense_layer(folder):
    flags = ["lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token"]
    add_modules(
        folder, Pooling={f"pooling_mode_{flag}": True for flag in flags}, Dense={"out_features": 5}, Normalize=None
    )
    dense = torch.nn.Linear(6 * 48, 5).requires_grad_(False)
    save_file(
        {f"linear.{key}": value.numpy() for key, value in dense.state_dict().items()},
        folder / "2_Dense/model.safetensors",
    )
    pipeline, states = open_any_checkpoint(folder).pipeline, torch.randn(6, 48)
    kept, weights = states[2:], torch.arange(3.0, 7)
    modes = [kept[0], kept.amax(0), kept.mean(0), kept.sum(0) / 2, weights @ kept / weights.sum(), kept[-1]]
    actual = pool(kept.numpy(), range(2, 6), pipeline.modes, pipeline.stages)
    np.testing.assert_allclose(actual, dense(torch.cat(modes)).tanh(), atol=1e-5)
    assert (pipeline.dimensions, pipeline.normalises) == (5, True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"auto_map": {"AutoModel": "modeling.Own"}}, "auto_map"),
        ({"num_attention_heads": 5}, "5 heads"),
        ({"num_hidden_layers": 1}, "no place in this model"),
        ({"intermediate_size": 81}, "intermediate.dense.weight has shape"),
        ({"architectures": ["BertForSequenceClassification"], "num_labels": 1}, "classifier.weight is missing"),
        ({"model_type": "mpnet"}, "xlm-roberta"),
    ],
)
def test_a_config_that_is_not_implemented_is_refused_by_name(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=named):
        open_any_checkpoint(folder)


@pytest.mark.parametrize(
    ("modules", "named"),
    [
        ({"Pooling": {}, "LSTM": {}}, "LSTM"),
        ({"Pooling": {"pooling_mode": "median"}}, "median"),
        ({"Pooling": None}, "1_Pooling/config.json"),
        ({"Pooling": {}, "Dense": {"out_features": 2}}, "pickled"),
        ({"Pooling": {}, "Dense": {"out_features": 2, "activation_function": "own.Tanh"}}, "activation_function"),
    ],
)
def test_so_are_modules(folder, modules, named):
    add_modules(folder, **modules)
    with pytest.raises(InputError, match=named):
        open_any_checkpoint(folder)


def test_an_encoder_does_not_generate_and_its_weights_must_be_finite(folder):
    with pytest.raises(InputError, match="is an encoder"):
        open_checkpoint(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["encoder.layer.0.output.dense.bias"][3] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match="not finite"), loaded(folder):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        encoders.MINILM,
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
        "google-bert/bert-base-multilingual-cased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_real_encoders_agree_with_transformers_in_every_script(source):
    reference, texts = encoders.from_pretrained(source), [*SCRIPTS, " ".join(SCRIPTS) * 20]
    with loaded(source) as service:
        vectors = run(service, lambda reader: reader.from_strings(texts, None, Truncation()))
        length = service.encoders[source].max_length
    expected = [reference.states(text, truncation=True, max_length=length).mean(axis=0) for text in texts]
    np.testing.assert_allclose(vectors, expected, atol=1e-4)


@pytest.mark.slow
def test_a_real_reranker_agrees_with_transformers():
    reference = encoders.from_pretrained(encoders.RERANKER, transformers.AutoModelForSequenceClassification)
    with loaded(encoders.RERANKER) as service:
        logits = run(service, lambda reader: reader.from_pairs([("What does the fox do?", x) for x in SCRIPTS], None))[
            :, 0
        ]
    expected = torch.tensor([reference.score("What does the fox do?", each) for each in SCRIPTS], dtype=float).logit()
    np.testing.assert_allclose(logits, expected, atol=1e-4)
