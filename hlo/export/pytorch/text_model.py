"""Traces a model of transformers as a function of token ids, for any batch and any length."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle, islice
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel, masking_utils

from hlo.export.pytorch.module import export_module
from hlo.export.pytorch.program import as_numpy, read_program
from hlo.export.pytorch.substitutes import SUBSTITUTES
from hlo.export.traced import Case, Limits, Traced, refusal
from hlo.ir.tensors import ANY
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError
from hloserve.model.machine import usable_memory

logger = logging.getLogger("hloserve")

_AXES = {0: "batch", 1: "length"}
_EXAMPLE_BATCH, _EXAMPLE_LENGTH = 3, 11  # Unlike any of a model's own sizes.
# One token, which PyTorch never traces; a batch; and more than a chunk of transformers' own recurrences.
_CHECKED = ((1, 1), (2, 9), (1, 70))
_USUAL_CHOSEN, _MEMORY_SHARE = 8, 1 / 6  # Experts for each token, and what a check may take for copies of them.
# The keys of a config that give a length at which tokens stop seeing each other, or are taken in another block.
_WINDOW_KEY = re.compile(r"(^|_)(window|chunk)(_size|_length)?$|^local_attention$")
_PAST_WINDOW = 16  # Tokens of a check that lie beyond a window.
_MOST_PRODUCTS = 2e12  # Multiplications in one run of such a check, which take a laptop's processor some 20 seconds.
_COPIES = 6  # Of a check's largest value, such as the logits, that are held at once.
_FEW_LENGTHS = 8  # So many are quick to check one by one.
_CONTEXT_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
# The share by which a long sum in float32 may be off, and how many times its effect in one run is put down to that.
_ROUNDING, _NOISE_MARGIN = 1e-6, 20
_TEXT = (
    "The harbour froze early that year, and by December the ferry no longer ran. People walked across the ice "
    "instead, pulling 40 kg of flour, lamp oil and letters on sledges. 'How long will it hold?' the children asked "
    "each morning. Nobody knew; but in 1893, according to the keeper's log, it had held until the second week of April."
)


class TextWrapper(nn.Module):
    """A model as a function of token ids. Its subclasses say what it gives."""

    inputs: tuple[str, ...] = ("tokens",)  # The names of its arguments. Any second one has the tokens' types.

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def check(self, cases: list[Case]) -> None:
        """Raises InputError if its outputs show that it is not what it is meant to be."""


class _Widened(nn.Module):
    def forward(self, stored: Tensor) -> Tensor:
        return stored.float()


@patch.object(PreTrainedModel, "dtype", torch.float32)  # Or a model would round to the type that it is stored in.
def trace_text_model(module: TextWrapper, tokenizer: Tokenizer, max_context: int | None) -> Traced:
    """Traces the model, which is changed to compute in float32. Its cases are PyTorch's results for a text."""
    model, axes = module.model, dict.fromkeys(module.inputs, _AXES)
    allowed = Limits(most=longest_context(model, max_context))
    text, sizes = _text(tokenizer, model.get_input_embeddings()), _sizes_to_check(model, allowed)
    weight_names = _widen(model.eval())
    logger.info("Running it in PyTorch")
    cases = [_case(module, text, *size) for size in sizes]
    module.check(cases)
    logger.info("Tracing it")
    with _traceable(model):
        example = _inputs(module, text, _EXAMPLE_BATCH, allowed.nearest(_EXAMPLE_LENGTH))
        program = export_module(module, (), example, axes, {"length": allowed.most})
    traced = read_program(program, axes, weight_names)
    batch, length = traced.limits["batch"], traced.limits["length"]
    if length.least <= _FEW_LENGTHS:  # A prompt may be shorter than the trace promises, so each such length is checked.
        length = Limits(1, length.most, (*range(2, length.least), *length.doubtful))
    if any((batch.nearest(rows), length.nearest(tokens)) != (rows, tokens) for rows, tokens in sizes):
        raise InputError(f"its code branches on the sizes, and a trace holds only for {batch} rows of {length} tokens")
    if length.most != allowed.most:
        logger.warning("Its code takes another branch for more than %d tokens, so the bundle ends there.", length.most)
    doubtful = [*((size, 2) for size in batch.doubtful), *((1, size) for size in length.doubtful)]
    cases += [_case(module, text, *size) for size in doubtful]
    if past := _length_past_windows(model, length, sizes[-1][1], cases[0].outputs[0].shape[-1]):
        logger.info("Running it in PyTorch on %d tokens, to pass its window", past)
        cases.append(_case(module, text, 1, past))
    limits, context = {"batch": batch, "length": length}, None if length.most == ANY else length.most
    return replace(traced, limits=limits, cases=cases, tokenizer=tokenizer, max_positions=context)


def _sizes_to_check(model: PreTrainedModel, allowed: Limits) -> list[tuple[int, int]]:
    """The batches and lengths of the checks, with the longest last."""
    most = _most_tokens(model)
    return list(dict.fromkeys((batch, allowed.nearest(min(length, most // batch))) for batch, length in _CHECKED))


def _most_tokens(model: PreTrainedModel) -> int:
    """The most tokens in a check. Run as it is written, a bundle copies a matrix for each expert of each token."""
    entry = max((each[0].numel() for each in model.parameters() if each.ndim == 3), default=1)
    return max(int(_MEMORY_SHARE * usable_memory()) // (_USUAL_CHOSEN * entry * torch.float32.itemsize), 4)


def _length_past_windows(model: PreTrainedModel, allowed: Limits, checked: int, width: int) -> int | None:
    """The length of one more check, which passes the longest of the model's windows that it can afford to.

    The other checks reach `checked` tokens, and `width` is that of the output for a token.
    """
    config = model.config.get_text_config(decoder=True)
    windows = {value for key, value in config.to_dict().items() if _WINDOW_KEY.search(key) and type(value) is int}
    heads = heads if isinstance(heads := getattr(config, "num_attention_heads", 1), int) else 1
    for window in sorted((each for each in windows if each >= checked), reverse=True):
        if (length := allowed.nearest(window + _PAST_WINDOW)) <= window:  # The bundle takes no text that passes it.
            continue
        largest = length * max(width, heads * length) * torch.float32.itemsize  # The output, or a layer's scores.
        fits = _COPIES * largest <= _MEMORY_SHARE * usable_memory() and length <= _most_tokens(model)
        if fits and length * model.num_parameters() <= _MOST_PRODUCTS:
            return length
        logger.warning("The check does not pass its window of %d tokens, which takes too much time or memory.", window)
    return None


def longest_context(model: PreTrainedModel, asked: int | None) -> int:
    """The most tokens that the bundle takes, or ANY for a model without positions."""
    config = model.config.get_text_config(decoder=True)
    limits = [value for key in _CONTEXT_KEYS if isinstance(value := getattr(config, key, None), int) and value > 0]
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *ropes.values()):
        # Beyond this LongRoPE turns every token by other angles, also the earlier ones.
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
    for table in model.modules():
        if isinstance(table, nn.Embedding) and table is not model.get_input_embeddings():
            # RoBERTa and its kin number their positions from after the padding token's id.
            rows, padding = table.num_embeddings, table.padding_idx
            if rows in limits and padding is not None:
                limits.append(rows - padding - 1)
    if asked and limits and asked > min(limits):
        raise InputError(f"--max-context is {asked}, but the model can be exported for at most {min(limits)} positions")
    return asked or min(limits, default=ANY)


def _widen(model: PreTrainedModel) -> dict[str, str]:
    """Makes each 16-bit weight a float32 one whenever it is read, so that it is stored and held as it is.

    Returns each weight's name in the model, by the name that a trace of a `TextWrapper` gives it.
    """
    names = {}
    for path, module in list(model.named_modules()):
        tensors = [*module.named_parameters(path, False, False), *module.named_buffers(path, False, False)]
        # A loop over experts would otherwise widen the whole stack for each.
        if all(next(child.parameters(), None) is None for child in module.children()):
            module.forward = parametrize.cached()(module.forward)
        for name, tensor in tensors:
            own = name.rpartition(".")[2]
            if tensor.dtype in (torch.bfloat16, torch.float16):
                parametrize.register_parametrization(module, own, _Widened(), unsafe=True)
                names[f"model.{name.removesuffix(own)}parametrizations.{own}.original"] = name
            else:
                names[f"model.{name}"] = name
    return names


def _text(tokenizer: Tokenizer, embedding: nn.Module) -> list[int]:
    """The tokens of the checks. Without a tokenizer they are the text's bytes."""
    ids = tokenizer.encode(_TEXT) if tokenizer.backend else list(_TEXT.encode())
    return [each % getattr(embedding, "num_embeddings", sys.maxsize) for each in ids]


def _inputs(module: TextWrapper, text: list[int], batch: int, length: int) -> dict[str, Tensor]:
    tokens = torch.tensor(list(islice(cycle(text), batch * length))).reshape(batch, length)
    second_half = (torch.arange(length) > length // 2).long().repeat(batch, 1)
    return dict(zip(module.inputs, (tokens, second_half), strict=False))


def _case(module: TextWrapper, text: list[int], batch: int, length: int) -> Case:
    try:
        with torch.no_grad():
            (output,) = map(as_numpy, module(**_inputs(module, text, batch, length)).values())
    except Exception as error:
        raise refusal("PyTorch cannot run it on token ids alone", error) from error
    if output.shape[:-1] not in ((batch, length), (batch,)):
        raise InputError(f"it gives an output of shape {list(output.shape)} for {batch} x {length} tokens")
    if np.isnan(output).any():
        raise InputError("PyTorch gives NaN for it, so an export cannot be checked")
    inputs = _inputs(module, text, batch, length)
    return Case({name: each.numpy() for name, each in inputs.items()}, [output], _noise(module, inputs, output))


def _noise(module: TextWrapper, inputs: dict[str, Tensor], output: np.ndarray) -> np.ndarray:
    """A bound on how far rounding moves each row of the output, from a run in which each layer's result is shaken."""
    generator = torch.Generator().manual_seed(0)

    def shake(_: nn.Module, arguments: object, result: object) -> object:
        if isinstance(result, Tensor) and result.dtype == torch.float32:
            return result * (1 + _ROUNDING * torch.randn(result.shape, generator=generator))
        return result

    with ExitStack() as stack, torch.no_grad():
        for layer in (each for each in module.modules() if isinstance(each, nn.Linear | nn.Embedding)):
            stack.enter_context(layer.register_forward_hook(shake))
        (shaken,) = map(as_numpy, module(**{name: each.clone() for name, each in inputs.items()}).values())
    with np.errstate(invalid="ignore"):  # A logit may be infinite.
        return _NOISE_MARGIN * np.nan_to_num(np.abs(shaken - output)).max(axis=-1, keepdims=True)


@contextmanager
def _traceable(model: PreTrainedModel) -> Iterator[None]:
    """Has transformers compute the same in ways that do not branch or loop on values or on the length."""
    with ExitStack() as stack:
        for source in {sys.modules[each.__module__] for module in model.modules() for each in type(module).__mro__}:
            for name in SUBSTITUTES.keys() & vars(source).keys():
                stack.enter_context(patch.object(source, name, SUBSTITUTES[name]))
        # Each row is one text. transformers sees that from the positions' values, which a trace does not have.
        stack.enter_context(patch.object(masking_utils, "find_packed_sequence_indices", lambda positions: None))
        for module in model.modules():
            # Some kinds of RoPE look for the last position, to change their frequencies beyond the context.
            if hasattr(module, "rope_type"):
                kinds = module.rope_type
                fixed = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
                stack.enter_context(patch.object(module, "rope_type", fixed))
        stack.callback(model.set_experts_implementation, "eager")
        model.set_experts_implementation("batched_mm")
        yield
