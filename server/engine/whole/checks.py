"""Finds out whether a module that maps token ids to numbers is a causal language model."""

from typing import NamedTuple

import numpy as np

from hlo.compile.incremental.roles import is_vocabulary
from hlo.formats.program import Slot
from hlo.ir.error import relative_error
from hloserve.model.errors import InputError
from server.engine.whole.texts import DYNAMIC_CONTEXT, TextModule


class _Tolerance(NamedTuple):
    """The error in a row of logits that rounding explains."""

    exact: float
    coarse: float  # With 16-bit floats or quantised weights.


_AT_ONE_LENGTH, _AT_TWO_LENGTHS = _Tolerance(1e-5, 0.01), _Tolerance(1e-3, 0.1)


def check_language_model(module: TextModule, *, is_forced: bool, is_asked: bool) -> int:
    """Raises InputError unless the module can generate, and returns the size of its vocabulary.

    Unless `is_forced`, it must have a logit for each token id, and no input's role is taken from its order alone.
    `is_asked` says whether the user chose the context.
    """
    width, tables = module.logits.type.shape[-1], module.given.vocabularies
    if not is_forced:
        if tables and not any(is_vocabulary(rows, width) for rows in tables):
            raise InputError(f"it has {max(tables)} token ids, and its {module.logits.type} are not their logits")
        _settle_roles(module)
    ids = max(2, min([width, *tables]))
    short = np.random.default_rng(0).integers(ids, size=min(module.context, module.padded(2)))
    logits = _check_causal(module, short, ids)
    module.keep_within_bound(is_asked=is_asked)
    if (more := min(module.context, DYNAMIC_CONTEXT) - len(short)) > 0:
        long = _check_causal(module, np.r_[short, np.random.default_rng(1).integers(ids, size=more)], ids)
        module.may_pad = _agree(module, long[: len(short)], logits, _AT_TWO_LENGTHS)
    return logits.shape[-1]


def _settle_roles(module: TextModule) -> None:
    """Requires of each input whose role only its order gave that it acts as a padding mask."""
    guessed = module.given.guessed
    per_token = [slot for slot in guessed if module.roles[slot] != "start"]
    module.roles |= dict.fromkeys(per_token, "padding_mask")
    for slot in guessed:
        if slot not in per_token or not _hides_tokens(module, slot):
            raise InputError(f"what to pass as {slot.name} cannot be told; --execute-module goes by the inputs' order")


def _hides_tokens(module: TextModule, slot: Slot) -> bool:
    """Whether a zero in this input hides a token from the next one."""
    length, rows = module.padded(2), []
    for first in (0, 1):
        arrays = module.inputs([[first, 1]], length)
        arrays[slot.name][..., 0] = 0
        rows.append(module.run(arrays, length)[0, 1])
    return _agree(module, rows[0], rows[1], _AT_ONE_LENGTH)


def _check_causal(module: TextModule, text: np.ndarray, ids: int) -> np.ndarray:
    """Requires that changing the end of a text leaves the logits before that as they are. Returns the text's."""
    (logits,), length = module([text.tolist()]), len(text)
    for kept in sorted({1, length // 2 | 1, length - 1} - {length}):  # An odd place is inside any usual block.
        (changed,) = module([np.r_[text[:kept], (text[kept:] + 1) % ids].tolist()])
        if not _agree(module, changed[:kept], logits[:kept], _AT_ONE_LENGTH):
            raise InputError("a token's logits depend on the tokens after it, so it is not a causal language model")
    return logits[:length]


def _agree(module: TextModule, first: np.ndarray, second: np.ndarray, tolerance: _Tolerance) -> bool:
    error, executable = relative_error(first, second, by_row=True), module.model.executables[0]
    if not tolerance.exact < error <= tolerance.coarse:
        return error <= tolerance.exact
    return bool(executable.tuning and executable.tuning.quant) or executable.coarsest_float().itemsize < 4
