"""Opens a draft model, and refuses one whose token ids mean something else than the model's."""

from pathlib import Path

from hloserve.checkpoints.checkpoint import Checkpoint, LanguageModel
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.errors import InputError, about

_PADDING = 0.01  # The models of one family pad the same vocabulary to sizes that differ by less than this share.


def open_draft(source: str | Path, model: LanguageModel, *, needs_weights: bool = True) -> Checkpoint:
    with about("the draft model"):
        draft = open_checkpoint(source, needs_weights=needs_weights)
    if difference := _vocabulary_difference(draft, model):
        raise InputError(f"{draft.name} cannot draft for {model.name}, which has another vocabulary: {difference}")
    return draft


def vocabulary_size(model: LanguageModel) -> int:
    """The number of ids that may be chosen. The model's matrices may be padded past the tokenizer's."""
    return min(model.tokenizer.size or model.step.spec.vocabulary, model.step.spec.vocabulary)


def _vocabulary_difference(draft: Checkpoint, model: LanguageModel) -> str | None:
    draft_size, size = vocabulary_size(draft), vocabulary_size(model)
    if abs(draft_size - size) > _PADDING * size:
        return f"the draft has {draft_size:,} tokens and the model {size:,}"
    if draft.tokenizer.backend and model.tokenizer.backend:
        for id in range(min(draft_size, size)):
            drafted, own = draft.tokenizer.backend.id_to_token(id), model.tokenizer.backend.id_to_token(id)
            if drafted != own:
                return f"token {id} is {drafted!r} in the draft and {own!r} in the model"
    return None
