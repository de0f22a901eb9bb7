"""Runs a language model's own graph on a text, with no rewrite, for its derived step to be compared with."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import jax
import numpy as np

from hlo.compile.incremental.roles import Inputs
from hlo.compile.incremental.signature import PICK, Reading, Signature, with_signature
from hlo.formats.program import Function
from hlo.ir.passes.widen import widen
from hlo.ir.workarounds import compile_graph
from hlo.ir.xla import to_device
from hloserve.model.errors import InputError

_TOKENS = 150  # That are compared, where the module leaves a choice. They take several pages and several steps.
_FEW_TOKENS = 8
_MOST_GATHERED = 2**28  # Elements, which limit the tokens.
_MOST_CALLS = 40  # Of a module that has its own cache.


class Expected(NamedTuple):
    """One row of the module's logits."""

    logits: np.ndarray
    positions: tuple[int, ...]  # It is that of one of these. A caller picks a token by its index or by a count.


def reference_logits(
    function: Function, inputs: Inputs, signature: Signature, context: int, vocabulary: int, device: jax.Device
) -> tuple[list[int], list[Expected]]:
    """A random text, and logits of its tokens. They are computed in float32 even if the module has fewer bits."""
    reading, ids = signature.reading, min([vocabulary, *inputs.vocabularies])

    def shortened(length: int) -> Signature | None:
        if reading.shortest and length < reading.length:
            with suppress(InputError):  # It may take only some lengths.
                return with_signature(function, inputs, Reading(length, has_cache=False, slots=length))
        return None

    # Run as it is written, a mixture copies a matrix for each expert of each token.
    gathered = max((node.result.type.size for node in signature.graph.nodes if node.name == "gather"), default=0)
    most = max(2 * _FEW_TOKENS, _MOST_GATHERED * reading.length // max(gathered, 1))
    signatures = shortened(min(_TOKENS, most)) or signature, shortened(_FEW_TOKENS)
    runs = [_run(each, context, ids, vocabulary, device) for each in signatures if each]
    return runs[0][0], [row for _, rows in runs for row in rows]


def _run(
    signature: Signature, context: int, ids: int, vocabulary: int, device: jax.Device
) -> tuple[list[int], list[Expected]]:
    """A shorter text is the start of a longer one."""
    reading = signature.reading
    graph, length = widen(signature.graph), signature.reading.length
    calls = max(1, min(_MOST_CALLS, _TOKENS // length, context // length)) if reading.has_cache else 1
    text = np.random.default_rng(0).integers(ids, size=calls * length, dtype=np.int32)
    executable = compile_graph(graph, device, {"xla_gpu_autotune_level": 0} if device.platform == "gpu" else {})
    arrays = {
        index: to_device(np.asarray(weight.read(), graph.arguments[index].type.dtype), device)
        for index, weight in signature.weights.items()
    }
    is_picked, pick = graph.arguments[PICK] in graph.users, min(length, _TOKENS) - 1
    expected: list[Expected] = []
    for start in range(0, len(text), length):
        given = text[start : start + length], *(np.array(each, np.int32) for each in (start, 0, start + pick, 0))
        logits, *caches = executable.execute([*(to_device(each, device) for each in given), *arrays.values()])
        arrays |= dict(zip(signature.caches, caches, strict=True))
        rows = np.asarray(logits).reshape(signature.batch, -1, vocabulary)[0]
        places: Sequence[tuple[int, ...]] = [(index,) for index in range(min(length, _TOKENS))]
        if len(rows) < length:
            places = [(pick, pick - 1) if is_picked else (length - 1,)]
        expected += [
            Expected(row.copy(), tuple(start + at for at in own)) for row, own in zip(rows, places, strict=False)
        ]
    return text[: max(expected[-1].positions) + 1].tolist(), expected
