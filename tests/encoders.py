"""Small encoders made by transformers, which is also their reference, and a way to serve them."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import transformers

from server.api.service import Service
from server.engine.options import Options
from server.engine.runners.peers import find_peers
from server.launch.load import load
from server.launch.settings import Settings

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SCRIPTS = [
    "The Quick brown fox jumps over the lazy dog.",
    "  Crème brûlée,\tStraße und İstanbul\r\n",
    "Привет, мир! Καλημέρα κόσμε",
    "日本語のテキストと中文句子。",
    "한국어 문장 ﬁ ½",
    "مرحبا بالعالم שלום עולם",
    "नमस्ते दुनिया สวัสดีชาวโลก",
    "😀🎉 zero\u200bwidth \x00 no-break\xa0space",
    "a [SEP] b [MASK] <pad> c </s> d <mask>",
    "x",
]
_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


class SavedEncoder(NamedTuple):
    folder: Path
    reference: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerBase

    def run(self, *texts, **options):
        with torch.no_grad():
            return self.reference(**self.tokenizer(*([each] for each in texts), return_tensors="pt", **options))

    def states(self, text, **options):
        return self.run(text, **options).last_hidden_state[0].numpy()

    def embedding(self, text, **options):
        """With mean pooling and normalisation."""
        mean = self.states(text, **options).mean(axis=0)
        return mean / np.linalg.norm(mean)

    def score(self, query, document, **options):
        return self.run(query, document, **options).logits.sigmoid().item()


def from_pretrained(source, kind=transformers.AutoModel):
    return SavedEncoder(source, kind.from_pretrained(source).eval(), transformers.AutoTokenizer.from_pretrained(source))


def tokenizer_of(kind):
    characters = sorted(set("".join(SCRIPTS) + "".join(SCRIPTS).lower()) - set(" \t\r\n\x00\xa0"))
    if kind == "bert":
        pieces = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            "the",
            *characters,
            *(f"##{each}" for each in characters),
        ]
        return transformers.BertTokenizer({piece: id for id, piece in enumerate(pieces)})
    if kind == "roberta":
        pieces = [*_SPECIALS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "he"]
        return transformers.RobertaTokenizer({piece: id for id, piece in enumerate(pieces)}, [("h", "e")])
    return transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in (*_SPECIALS, "▁", "▁the", *characters)])


def save_encoder(folder, kind="bert", model_class=transformers.AutoModel, **settings):
    tokenizer = tokenizer_of(kind if "roberta" in kind else "bert")
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
    inputs = {"vocab_size": len(tokenizer), "max_position_embeddings": 100, "type_vocab_size": 1 + (kind == "bert")}
    torch.manual_seed(0)
    model = model_class.from_config(transformers.AutoConfig.for_model(kind, **sizes | inputs | settings)).eval()
    with torch.no_grad():  # The usual start, with unit norms and zero biases, would hide mistakes.
        for name, weight in model.named_parameters():
            weight.normal_(
                float("norm.weight" in name.lower()), 0.3 if weight.ndim == 1 else 1.5 * weight.shape[-1] ** -0.5
            )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if kind != "bert":
        edit_json(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    return SavedEncoder(folder, model, transformers.AutoTokenizer.from_pretrained(folder))


def save_reranker(folder, kind="bert", **settings):
    return save_encoder(folder, kind, transformers.AutoModelForSequenceClassification, **{"num_labels": 1} | settings)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def add_modules(folder, **modules):
    """Writes sentence-transformers' files for these modules after the transformer, each with its config or None."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules.items(), 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            write_json(folder / f"{index}_{kind}" / "config.json", config)
    write_json(folder / "modules.json", listed)


@contextlib.contextmanager
def loaded(*sources, tokenizer=None, **options):
    service = Service()
    settings = Settings(sources=tuple(map(str, sources)), tokenizer=tokenizer, options=Options(**options))
    try:
        load(service, settings, find_peers(settings.options))
        yield service
    finally:
        service.close()
