"""Tells whether a module's function is a text encoder, and what its inputs and its output are."""

from pathlib import Path
from typing import NamedTuple

from hlo.compile.incremental.derive import longest_text
from hlo.compile.incremental.roles import PER_TOKEN, Inputs, is_vocabulary, read_inputs
from hlo.formats.program import Function, Slot
from hlo.ir.tensors import ANY
from hloserve.checkpoints.checkpoint import TextEncoder
from hloserve.checkpoints.formats.sentence_transformers import (
    numbered_labels,
    read_labels,
    read_max_length,
    read_pipeline,
)
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError
from server.engine.whole.inputs import require_texts

_OPEN_LENGTH = 512  # For a symbolic length that nothing bounds.
_MOST_UNNAMED_LABELS = 31  # An output for each text that is wider, and whose name says nothing, is an embedding.
_SCORE_WORDS, _EMBEDDING_WORDS = ("logit", "score", "label"), ("embed",)


class NoEncoderError(InputError):
    """A function's inputs or outputs are not those of a text encoder."""


class TextFunction(NamedTuple):
    function: Function
    inputs: Inputs
    output: Slot
    encoder: TextEncoder

    @property
    def is_pooled(self) -> bool:
        return _is_pooled(self.output, self.inputs)

    @property
    def padding_id(self) -> int:
        tokenizer = self.encoder.tokenizer
        return (
            tokenizer.backend and tokenizer.backend.token_to_id(tokenizer.template_tokens.get("pad_token", ""))
        ) or 0


def may_encode(function: Function) -> bool:
    """By its types alone: it takes a few lists of integers or masks, and gives floats that are no cache."""
    taken = [slot.type for slot in function.inputs if not slot.default]
    takes_lists = 0 < len(taken) <= len(PER_TOKEN) + 1 and all(len(each.shape) in (1, 2) for each in taken)
    gives_floats = all(slot.type.is_float for slot in function.outputs)
    return takes_lists and any(each.is_integer for each in taken) and gives_floats and bool(function.outputs)


def read_text_function(function: Function, name: str, tokenizer: Tokenizer, settings: Path) -> TextFunction:
    """`settings` is a folder, which may have sentence-transformers' files."""
    try:
        inputs = read_inputs(function, is_encoder=True)
        require_texts(inputs)
        if others := [slot for slot, role in inputs.roles.items() if role not in (*PER_TOKEN, "token_types")]:
            raise InputError(f"it takes {others[0].name}, which no text has")
        vocabulary = max(inputs.vocabularies, default=tokenizer.size or 0)
        output = _find_output(function, inputs, vocabulary)
    except InputError as error:
        raise NoEncoderError(str(error)) from error
    is_pooled, width = _is_pooled(output, inputs), _width(output, inputs)

    labels = read_labels(settings) if is_pooled and not _is_named(output, _EMBEDDING_WORDS) else ()
    are_scores = _is_named(output, _SCORE_WORDS) or (
        width <= _MOST_UNNAMED_LABELS and not _is_named(output, _EMBEDDING_WORDS)
    )
    if len(labels) != width:
        labels = numbered_labels(width) if is_pooled and are_scores else ()

    meant, length = read_max_length(settings), inputs.tokens.type.shape[-1]
    if length == ANY:
        length = longest_text(function, inputs, meant) or meant or _OPEN_LENGTH
    types = [inputs.purposes[slot.name].table_rows for slot, role in inputs.roles.items() if role == "token_types"]
    encoder = TextEncoder(
        name=name,
        tokenizer=tokenizer,
        pipeline=read_pipeline(settings, width, labels, is_pooled=is_pooled),
        vocabulary=vocabulary,
        max_length=min(length, meant or length),
        has_token_types=any(min(rows, default=2) > 1 for rows in types),
    )
    return TextFunction(function, inputs, output, encoder)


def _find_output(function: Function, inputs: Inputs, vocabulary: int) -> Slot:
    """One that is named as scores or as a text's embedding, or else the first."""
    if any(
        is_vocabulary(vocabulary, _width(each, inputs)) and not _is_named(each, ("hidden", "embed"))
        for each in function.outputs
    ):
        raise InputError("it gives a number for each token id, as a language model does")
    pooled = [each for each in function.outputs if _is_pooled(each, inputs)]
    output = next((each for each in pooled if _is_named(each, _SCORE_WORDS + _EMBEDDING_WORDS)), function.outputs[0])
    has_rows = output.type.shape[:-1] == inputs.tokens.type.shape and not _is_named(output, _SCORE_WORDS)
    if not (output in pooled or has_rows) or _width(output, inputs) == ANY:
        raise InputError(
            f"{output.name} is {output.type}, and not a vector for each token, or one or scores for each text"
        )
    return output


def _is_pooled(output: Slot, inputs: Inputs) -> bool:
    batch = inputs.tokens.type.shape[:-1]
    return output.type.shape[: len(batch)] == batch and len(output.type.shape) <= len(batch) + 1


def _width(output: Slot, inputs: Inputs) -> int:
    return output.type.shape[-1] if len(output.type.shape) >= len(inputs.tokens.type.shape) else 1


def _is_named(output: Slot, words: tuple[str, ...]) -> bool:
    return any(word in output.name.lower() for word in words)
