"""Traces an embedder of transformers as a function to its hidden states, and a classifier as one to its scores."""

from dataclasses import replace
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from hlo.export.pytorch.loading import load_auto_tokenizer, load_model, load_tokenizer
from hlo.export.pytorch.text_model import TextWrapper, longest_context, trace_text_model
from hlo.export.traced import Traced
from hlo.ir.tensors import ANY
from hloserve.checkpoints.formats import sentence_transformers
from hloserve.checkpoints.formats.sentence_transformers import LogitScore
from hloserve.checkpoints.sources import choose_tokenizer
from hloserve.checkpoints.tokenizers.encoders import add_lower_casing
from hloserve.model.errors import InputError


class _Output(TextWrapper):
    def __init__(self, model: transformers.PreTrainedModel, name: str, *, has_token_types: bool) -> None:
        super().__init__(model)
        self.name, self.inputs = name, ("tokens", "token_types") if has_token_types else ("tokens",)

    def forward(self, tokens: Tensor, token_types: Tensor | None = None) -> dict[str, Tensor]:
        types = {} if token_types is None else {"token_type_ids": token_types}
        return {self.name: self.model(input_ids=tokens, return_dict=True, **types)[self.name]}


class _NextTokenScore(TextWrapper):
    """A language model's head is cut down to the tokens that the score reads."""

    def __init__(self, model: transformers.PreTrainedModel, score: LogitScore) -> None:
        super().__init__(model)
        head, ids = model.get_output_embeddings(), list(score.model_dump(exclude_none=True).values())
        if max(ids) >= len(head.weight):
            raise InputError(f"its score reads the token {max(ids)}, which the model lacks")
        for name, tensor in list(head.named_parameters()):
            setattr(head, name, nn.Parameter(tensor[ids].detach()))

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        logits = self.model(input_ids=tokens, return_dict=True).logits[:, -1]
        return {"logits": logits if logits.shape[1] == 1 else torch.sub(*logits.split(1, dim=1))}


def trace_encoder(folder: Path, dtype: str | None, tokenizer: str | None, max_context: int | None) -> Traced:
    """The bundle takes no padding, and no text longer than the model is meant for. Pooling is left to the server."""
    own = load_auto_tokenizer(folder)
    module: TextWrapper
    if score := sentence_transformers.read_logit_score(folder):
        module = _NextTokenScore(load_model(folder, dtype), score)
    else:
        kind, name = transformers.AutoModel, "last_hidden_state"
        if sentence_transformers.read_labels(folder):
            kind, name = transformers.AutoModelForSequenceClassification, "logits"
        model = load_model(folder, dtype, kind)
        has_types = "token_type_ids" in own.model_input_names and getattr(model.config, "type_vocab_size", 0) > 1
        module = _Output(model, name, has_token_types=has_types)
    config = module.model.config.get_text_config()
    config.use_cache = False
    if getattr(config, "pad_token_id", 0) is None:  # A decoder's classifier would refuse a batch.
        config.pad_token_id = -1

    if sentence_transformers.read_transformer_settings(folder).do_lower_case:
        add_lower_casing(own.backend_tokenizer)
    chosen = choose_tokenizer(replace(load_tokenizer(folder, config), backend=own.backend_tokenizer), tokenizer)
    limits = longest_context(module.model, None), sentence_transformers.read_max_length(folder)
    longest = max_context or min((each for each in limits if each and each != ANY), default=None)
    return replace(trace_text_model(module, chosen, longest), text_settings=folder)
