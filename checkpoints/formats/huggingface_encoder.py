"""A Hugging Face folder that holds an encoder: an embedding model, or a cross-encoder for reranking."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import RootModel

from hloserve.checkpoints.checkpoint import EncoderCheckpoint, StoredTensor
from hloserve.checkpoints.files import read_json, reading
from hloserve.checkpoints.formats.huggingface import CONFIG, absent_tensors, stored_tensors
from hloserve.checkpoints.formats.sentence_transformers import (
    read_labels,
    read_max_length,
    read_pipeline,
    read_transformer_settings,
)
from hloserve.checkpoints.matching import join_tensors, take_tensor
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.checkpoints.tokenizers.encoders import has_token_types, read_encoder_tokenizer
from hloserve.model.bert_step import BertStep
from hloserve.model.errors import about
from hloserve.model.families.bert import ENCODER_TYPES, Bert
from hloserve.model.pooling import Dense
from hloserve.model.weights.formats import FORMATS


def is_encoder(folder: Path) -> bool:
    return read_json(folder / CONFIG, RootModel[dict[str, Any]]).root.get("model_type") in ENCODER_TYPES


def read_encoder_config(folder: Path) -> Bert:
    """Refuses a model that cannot be run, by its config.json alone."""
    config = read_json(folder / CONFIG, Bert)
    with reading(folder / CONFIG):
        config.spec()
    return config


def open_encoder(folder: Path, name: str, *, is_config_only: bool = False) -> EncoderCheckpoint:
    """Opens an encoder's folder. `is_config_only` leaves out the weights and the tokenizer, as a plan can."""
    config, labels = read_encoder_config(folder), read_labels(folder)
    spec = config.spec()
    checkpoint = EncoderCheckpoint(
        name=name,
        tokenizer=Tokenizer(),
        pipeline=read_pipeline(folder, spec.hidden_size, labels, is_pooled=bool(labels)),
        vocabulary=spec.vocab_size,
        max_length=min(spec.max_length, read_max_length(folder) or spec.max_length),
        has_token_types=has_token_types(folder) and spec.token_types > 1,
        step=BertStep(spec),
        tensors=absent_tensors(folder, spec.weights, FORMATS["float32"]),
    )
    if is_config_only:
        return checkpoint

    pipeline = checkpoint.pipeline
    found = stored_tensors(folder, config.weight_name)
    with about(name):
        # What else the file holds is the head of some task, such as filling in masked words.
        body = {key: tensor for key, tensor in found.items() if key.startswith(("embeddings.", "encoder."))}
        tensors = join_tensors(spec.weights, body, config.weight_names)
        if labels:
            (first, last), hidden = config.classifier_modules, spec.hidden_size
            head = (
                _dense(found, first, (hidden, hidden), "Tanh"),
                _dense(found, last, (len(labels), hidden), "Identity"),
            )
            pipeline = replace(pipeline, stages=head, dimensions=len(labels))
    return replace(checkpoint, tensors=tensors, tokenizer=open_encoder_tokenizer(folder), pipeline=pipeline)


def open_encoder_tokenizer(folder: Path) -> Tokenizer:
    return read_encoder_tokenizer(folder, lower_case=read_transformer_settings(folder).do_lower_case)


def _dense(found: dict[str, StoredTensor], module: str, shape: tuple[int, int], activation: str) -> Dense:
    weight, bias = take_tensor(found, f"{module}.weight", shape), take_tensor(found, f"{module}.bias", shape[:1])
    return Dense(weight.floats(), bias.floats(), activation)
