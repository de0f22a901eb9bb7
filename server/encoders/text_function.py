"""Tells whether a module's function is a text encoder, and what its inputs and its output are."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hlo.compile.incremental.roles import PER_TOKEN, Inputs, is_vocabulary, read_inputs
from hlo.compile.input_analyses import InputAnalyses
from hlo.formats.program import Function, Slot
from hlo.ir.graph import DYNAMIC_LAYOUT, WHOLE_VIEWS, Value
from hlo.ir.patterns import behind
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
_PADDING_TOKENS = "<pad>", "[PAD]"  # For a bare vocabulary.
_MOVES = WHOLE_VIEWS | DYNAMIC_LAYOUT | {"slice"}
_SCORE_WORDS, _EMBEDDING_WORDS = ("logit", "score", "label"), ("embed",)


class NoEncoderError(InputError):
    """A function's inputs or outputs are not those of a text encoder."""


class TextFunction(NamedTuple):
    """A module's function, with what it takes to run it on texts."""

    function: Function
    inputs: Inputs
    output: Slot
    encoder: TextEncoder
    padding_id: int  # What fills a text up to a fixed length.

    @property
    def is_pooled(self) -> bool:
        return _is_pooled(self.output, self.inputs)

    @property
    def width(self) -> int:
        return _width(self.output, self.inputs)


def may_encode(function: Function) -> bool:
    """By its types alone: it takes a few lists of integers or masks, and gives floats that are no cache."""
    taken = [slot.type for slot in function.inputs if not slot.default]
    takes_lists = 0 < len(taken) <= len(PER_TOKEN) + 1 and all(len(each.shape) in (1, 2) for each in taken)
    gives_floats = all(slot.type.is_float for slot in function.outputs)
    return takes_lists and any(each.is_integer for each in taken) and gives_floats and bool(function.outputs)


def read_text_function(function: Function, name: str, tokenizer: Tokenizer, settings: Path) -> TextFunction:
    """`settings` is a folder, which may have sentence-transformers' files.

    Raises NoEncoderError if the function is none, and another InputError if those files or the tokenizer do not suit.
    """
    try:
        analyses = InputAnalyses(function)
        inputs = read_inputs(function, is_encoder=True, analyses=analyses)
        _require_only_texts(inputs)
        vocabulary = max(inputs.vocabularies, default=tokenizer.size or 0)
        output = _find_output(function, inputs, vocabulary)
    except InputError as error:
        raise NoEncoderError(str(error)) from error
    labels = _labels(output, inputs, settings)
    max_length = _max_length(function, inputs, read_max_length(settings))
    pipeline = read_pipeline(settings, _width(output, inputs), labels, is_pooled=_is_pooled(output, inputs))
    result = analyses.graph.results[function.outputs.index(output)]
    encoder = TextEncoder(
        name=name,
        tokenizer=tokenizer,
        pipeline=replace(pipeline, gives_probabilities=bool(labels) and _is_probability(result)),
        vocabulary=vocabulary,
        max_length=max_length,
        has_token_types=any(min(rows, default=2) > 1 for rows in _table_rows(inputs, "token_types")),
    )
    return TextFunction(function, inputs, output, encoder, _padding_id(tokenizer, inputs))


def _require_only_texts(inputs: Inputs) -> None:
    require_texts(inputs)
    for slot, role in inputs.roles.items():
        if role not in (*PER_TOKEN, "token_types"):
            raise InputError(f"it takes {slot.name}, which no text has")
    for slot, role in inputs.roles.items():
        if role != "positions" and slot.type.shape != inputs.tokens.type.shape:
            raise InputError(f"{slot.name} is not shaped as its tokens are")


def _labels(output: Slot, inputs: Inputs, settings: Path) -> tuple[str, ...]:
    """The labels of a text's scores: those of the settings, or else numbered ones. An embedding has none."""
    if not _is_pooled(output, inputs):
        return ()
    width, is_named_embedding = _width(output, inputs), _is_named(output, _EMBEDDING_WORDS)
    if not is_named_embedding and len(labels := read_labels(settings)) == width:
        return labels
    are_scores = _is_named(output, _SCORE_WORDS) or (width <= _MOST_UNNAMED_LABELS and not is_named_embedding)
    return numbered_labels(width) if are_scores else ()


def _max_length(function: Function, inputs: Inputs, configured: int | None) -> int:
    """The least of the function's own length, the rows of its tables of positions, and the length in its settings."""
    length = inputs.tokens.type.shape[-1]
    if length == ANY:
        from hlo.compile.incremental.derive import longest_text  # A start that derives nothing does without it.

        length = longest_text(function, inputs, configured) or configured or _OPEN_LENGTH
    positions = [rows for tables in _table_rows(inputs, "positions") for rows in tables]
    return min(length, configured or length, *positions)


def _table_rows(inputs: Inputs, role: str) -> list[frozenset[int]]:
    """For each input of this role, the rows of the tables that it indexes."""
    return [inputs.purposes[slot.name].table_rows for slot, own in inputs.roles.items() if own == role]


def _padding_id(tokenizer: Tokenizer, inputs: Inputs) -> int:
    names = tokenizer.template_tokens.get("pad_token", ""), *_PADDING_TOKENS
    found = [tokenizer.backend.token_to_id(name) for name in names if tokenizer.backend]
    if (id := next((each for each in found if each is not None), None)) is not None:
        return id
    if inputs.tokens.type.shape[-1] != ANY and "padding_mask" not in inputs.roles.values():
        raise InputError("it has a fixed length and no mask, and its tokenizer names no pad_token to fill it with")
    return 0


def _is_probability(result: Value) -> bool:
    """Whether a softmax or a sigmoid is the last step in computing it."""
    node = behind(result, _MOVES).node
    if not node or node.name != "divide":
        return bool(node and node.name == "logistic")
    total = behind(node.operands[1], _MOVES).node
    terms = [behind(each, _MOVES).node for each in total.operands] if total and total.name in ("add", "reduce") else []
    return any(each and each.name == "exponential" for each in terms)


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
