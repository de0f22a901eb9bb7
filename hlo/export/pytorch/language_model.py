"""Traces a causal language model of transformers as a function from token ids to logits, with no cache."""

from torch import Tensor
from transformers import PreTrainedModel

from hlo.export.pytorch.text_model import TextWrapper, trace_text_model
from hlo.export.traced import Case, Traced
from hlo.ir.error import relative_error
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError

_SEES_AHEAD = 1e-2  # The change in a token's logits, from later tokens, that is beyond any rounding.


class _Logits(TextWrapper):
    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        return {"logits": self.model(input_ids=tokens, use_cache=False, return_dict=True).logits}

    def check(self, cases: list[Case]) -> None:
        *shorter, longest = (case.outputs[0][0] for case in cases)  # These rows start with the same tokens.
        if any(relative_error(each, longest[: len(each)], average=True) > _SEES_AHEAD for each in shorter):
            raise InputError("it is not causal: in PyTorch, a token's logits change with the tokens after it")


def trace_language_model(model: PreTrainedModel, tokenizer: Tokenizer, max_context: int | None = None) -> Traced:
    return trace_text_model(_Logits(model), tokenizer, max_context)
