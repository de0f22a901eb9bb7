"""Makes each layer norm, RMS norm and softmax one call, however it is written."""

from functools import partial
from itertools import permutations
from typing import NamedTuple

import numpy as np

from hlo.ir.graph import PRODUCTS, Graph, Value
from hlo.run.tune.editor import Editor, Scope
from hlo.run.tune.formulas import Formula, find_formulas
from hlo.run.tune.kernel import Kernel
from hlo.run.tune.views import VIEWING, row_of

_TOLERANCE, _COARSE_TOLERANCE = 2e-6, 2e-2
# Quiet rows tell the epsilon, and loud ones show any clamp.
_SCALES = np.array([1e-9, 1e-6, 1e-4, 1e-2, 1, 1, 30, 1e4, 1e9])[:, None]
_MAX_COLUMNS = 1 << 20


class _Norm(NamedTuple):
    function: str
    epsilon: float
    gain: int | None  # Among the formula's vectors.
    shift: int | None


class _Softmax(NamedTuple):
    function: str
    overflows: bool  # As one does that does not subtract the largest score. The kernels never do.


def fuse_norms(graph: Graph, scope: Scope) -> Graph:
    editor = Editor(graph, scope)
    identify = partial(_identify_norm, tolerance=_COARSE_TOLERANCE if scope.is_coarse else _TOLERANCE)
    for formula, norm in find_formulas(editor, identify, of_rows=True):
        _replace(editor, formula, norm)
    return editor.finish()


def fuse_softmaxes(graph: Graph, scope: Scope) -> Graph:
    editor = Editor(graph, scope)
    for formula, softmax in find_formulas(editor, _identify_softmax, of_rows=True):
        # Its NaN is worth trading for an attention without scores, but not for a faster softmax.
        if not softmax.overflows or _feeds_a_product(editor, formula.result):
            _replace(editor, formula, _Norm(softmax.function, 0, None, None))
    return editor.finish()


def _feeds_a_product(editor: Editor, value: Value) -> bool:
    user = editor.sole_user(value)
    return bool(user and (user.name in PRODUCTS or (user.name in VIEWING and _feeds_a_product(editor, user.result))))


def _replace(editor: Editor, formula: Formula, norm: _Norm) -> None:
    builder, columns = editor.builder, formula.columns or 1
    builder.origin = next(node for node in formula.nodes if node.name != "reshape").origin
    x = builder.reshape(formula.x, [formula.x.type.size // columns, columns])
    gain, shift = (
        None if at is None else row_of(builder, formula.vectors[at], columns) for at in (norm.gain, norm.shift)
    )
    kernel = Kernel("map_rows", x, x.shape, norm.function, norm.epsilon, gain, shift)
    editor.replace(formula.result, kernel.add_to(builder)[0])


def _identify_norm(formula: Formula, tolerance: float) -> _Norm | None:
    if not 1 < (columns := formula.columns or 0) <= _MAX_COLUMNS:
        return None
    random = np.random.default_rng(0)
    x = (random.standard_normal((len(_SCALES), columns)) + 0.5) * _SCALES
    vectors = list(random.standard_normal((len(formula.vectors), columns)))
    if (actual := formula(x, vectors)) is None:
        return None
    # Without its vectors, a quiet row could not be told from 0 beside the shift.
    for gain, shift in {*permutations([*range(len(vectors)), *[None] * (2 - len(vectors))])}:
        bare = (actual - (0 if shift is None else vectors[shift])) / (1 if gain is None else vectors[gain])
        for function, centred in (("layer_norm", x - x.mean(axis=1, keepdims=True)), ("rms_norm", x)):
            for epsilon in (0.0, *(each for each in formula.numbers if each > 0)):
                expected = centred / np.sqrt((centred**2).mean(axis=1, keepdims=True) + epsilon)
                if _agrees(bare, expected, tolerance):
                    return _Norm(function, epsilon, gain, shift)
    return None


def _identify_softmax(formula: Formula) -> _Softmax | None:
    if formula.vectors or not 1 < (columns := formula.columns or 0) <= _MAX_COLUMNS:
        return None
    noise = np.random.default_rng(0).standard_normal(columns)
    masked = [np.where(np.arange(columns) % 2, fill, noise) for fill in (-np.inf, -1e9)]
    x = np.stack([noise, 20 * noise, *masked, noise + 1e9, noise - 1e9, np.full(columns, -np.inf)])
    if (actual := formula(x)) is None:
        return None
    weights = np.exp(x[:-1] - x[:-1].max(axis=1, keepdims=True))
    expected = weights / weights.sum(axis=1, keepdims=True)
    judged = np.isfinite(actual[:-1]).all(axis=1) | (np.arange(len(expected)) < 4)  # Only the far rows may overflow.
    if not _agrees(actual[:-1][judged], expected[judged], _TOLERANCE):
        return None
    function = "softmax" if np.isnan(actual[-1]).all() else "safe_softmax" if not actual[-1].any() else None
    return _Softmax(function, not judged.all()) if function else None


def _agrees(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Whether two results agree, with each row measured against its own size."""
    with np.errstate(invalid="ignore"):
        return bool((np.abs(actual - expected) <= tolerance * np.abs(expected).max(axis=1, keepdims=True)).all())
