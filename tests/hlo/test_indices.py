"""Which indices a served module refuses. What is valid follows from the documents of JAX and PyTorch."""

import lzma
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from hlo.formats.program import Weight
from hlo.formats.sources import open_program
from hlo.formats.tracing import lower_with_constants
from hlo.run.indices import check_indices, index_ranges
from hloserve.model.errors import InputError

DUMPS = Path(__file__).parent / "dumps"
ROWS = 7
TABLE = np.random.default_rng(0).standard_normal((ROWS, 3), np.float32)
MATRIX = np.random.default_rng(1).standard_normal((3, 3), np.float32)
IDS, MASK, WEIGHTS = np.zeros(4, np.int32), np.ones(4, bool), np.ones(4, np.float32)
LOGITS = np.zeros((4, ROWS), np.float32)
TRIED = {-(2**31), -100, -ROWS - 1, -ROWS, -1, 0, ROWS - 1, ROWS, 2**31 - 1}
PAST_EITHER_END = {index for index in TRIED if not -ROWS <= index < ROWS}
NO_TOKEN = {index for index in TRIED if not 0 <= index < ROWS}


def table(ids):
    return jnp.asarray(TABLE)[ids]


def take(ids, **options):
    return jnp.take(TABLE, ids, axis=0, **options)


def keep(mask, rows):
    return jnp.where(mask[..., None], rows, 0)


def picked(logits, labels):
    return jax.vmap(lambda row, label: row[label])(jax.nn.log_softmax(logits), labels)


def along_axis(logits, labels):
    """As optax computes the cross entropy with integer labels."""
    return jax.nn.logsumexp(logits, axis=1) - jnp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]


def torch_cross_entropy(labels, logits):
    """As PyTorch decomposes `nll_loss`."""
    counted = labels != -100
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.where(counted, labels, 0)[:, None], axis=1)
    return jnp.where(counted, -logprobs[:, 0], 0).sum() / counted.sum()


def layer_norm(x):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)


def attention_layer(x, mask):
    return x + jax.nn.softmax(jnp.where(mask, x @ x.T, -1e9)) @ x


def attention_pooling(ids, mask):
    rows = table(ids)
    return jax.nn.softmax(jnp.where(mask, rows @ MATRIX[0], -jnp.inf)) @ rows


def masked_scan(ids, mask):
    return jax.lax.scan(lambda sum, x: (jnp.where(x[1], sum + x[0], sum), None), jnp.zeros(3), (table(ids), mask))[0]


# A function of the indices and any other inputs, and which of the tried indices are a mistake.
CASES = {
    "plain": (table, [], NO_TOKEN),
    "one row": (lambda ids: table(ids.reshape(())), [], NO_TOKEN),
    "a vector": (lambda ids: jnp.asarray(TABLE[:, 0])[ids], [], PAST_EITHER_END),
    "a caller's table": (lambda ids, x: x[ids] @ MATRIX, [TABLE], PAST_EITHER_END),
    "a computed table": (lambda ids, x: (x @ MATRIX)[ids] @ MATRIX, [TABLE], PAST_EITHER_END),
    "an embedding": (lambda ids: table(ids) @ MATRIX, [], NO_TOKEN),
    "Flax's embedding": (
        lambda ids: nn.Embed(ROWS, 3).apply({"params": {"embedding": TABLE}}, ids) @ MATRIX,
        [],
        NO_TOKEN,
    ),
    "before masked attention": (lambda ids, mask: attention_layer(table(ids), mask) @ MATRIX, [MASK], NO_TOKEN),
    "beside another": (lambda ids, others: layer_norm(take(ids) + take(others)) @ MATRIX, [IDS], NO_TOKEN),
    "scaled": (lambda ids, gain: table(ids) * gain, [MATRIX[0]], NO_TOKEN),
    "in two tables": (lambda ids: table(ids) + jnp.ones((100, 3))[ids], [], NO_TOKEN),
    "clip": (lambda ids: take(ids, mode="clip") @ MATRIX, [], set()),
    "wrap": (lambda ids: take(ids, mode="wrap") @ MATRIX, [], set()),
    "fill": (lambda ids: take(ids, mode="fill", fill_value=0) @ MATRIX, [], set()),
    "fill with NaN": (lambda ids: take(ids, mode="fill"), [], set()),
    "NaN replaced": (lambda ids: jnp.nan_to_num(take(ids)) @ MATRIX, [], set()),
    "fill of integers": (lambda ids: jnp.arange(ROWS).at[ids].get(mode="fill"), [], set()),
    "fill of complex numbers": (lambda ids: jnp.take(TABLE * 1j, ids, axis=0), [], set()),
    "clip along an axis": (lambda ids, x: jnp.take_along_axis(x, ids[:, None], 1, mode="clip"), [LOGITS], set()),
    "a window": (lambda ids: jax.lax.dynamic_slice_in_dim(TABLE, ids.reshape(()), 2), [], set()),
    "windows": (jax.vmap(lambda id: jax.lax.dynamic_slice_in_dim(TABLE[:, 0], id, 2)), [], set()),
    "a remainder": (lambda ids: table(ids % ROWS), [], set()),
    "a bound": (lambda ids: keep(ids < ROWS, table(ids)), [], set()),
    "a computed bound": (lambda ids: keep(abs(ids) < ROWS, table(ids)), [], set()),
    "a list of ids": (lambda ids: keep(jnp.isin(ids, np.int32([1, 2])), table(ids)), [], set()),
    "one id": (lambda ids: keep(ids == 3, table(ids)), [], set()),
    "after an end": (lambda ids: keep(jnp.cumsum(ids == 2) == 0, table(ids)), [], set()),
    "-1 skipped": (lambda ids: keep(ids != -1, table(ids)), [], NO_TOKEN - {-1}),
    "negative ones skipped": (lambda ids: keep(ids >= 0, table(ids)), [], set()),
    "-1 replaced": (lambda ids: jnp.where((ids == -1)[:, None], 0, table(ids) @ MATRIX), [], NO_TOKEN - {-1}),
    "two sentinels": (lambda ids: keep(~((ids == 7) | (ids == -100)), table(ids)), [], NO_TOKEN - {7, -100}),
    "padding in the table": (lambda ids: table(ids) * (ids != 0)[:, None], [], NO_TOKEN),
    "a caller's sentinel": (lambda ids, pad: keep(ids != pad, table(ids)), [np.int32(0)], set()),
    "a caller's mask": (lambda ids, mask: keep(mask, table(ids) @ MATRIX), [MASK], set()),
    "a caller's length": (lambda ids, count: keep(jnp.arange(4) < count, table(ids)), [np.int32(0)], set()),
    "a caller's weights": (lambda ids, weights: weights @ table(ids), [WEIGHTS], set()),
    "a mask that is added": (lambda ids, mask: (table(ids) - 1e9 * ~mask[:, None]).max(0), [MASK], set()),
    "attention pooling": (attention_pooling, [MASK], set()),
    "a mask in a loop": (masked_scan, [MASK], set()),
    "labels along an axis": (lambda labels, x: jnp.where(labels != -100, along_axis(x, labels), 0), [LOGITS], set()),
    "indexed labels": (
        lambda labels, x: (picked(x, labels) * (labels != -100)).sum() / (labels != -100).sum(),
        [LOGITS],
        PAST_EITHER_END - {-100},
    ),
    "PyTorch's labels": (torch_cross_entropy, [LOGITS], set()),
}
TAKE_ONE_INDEX = ("one row", "a window")


def refused(function, name="input_0", tried=TRIED):
    ranges, found = index_ranges(function), set()
    for index in tried:
        try:
            check_indices(ranges, {name: np.int32([0, index, 1])})
        except InputError:
            found.add(index)
    return found


@pytest.fixture
def lowered(tmp_path):
    def lowered(function, *inputs, edit=str):
        (tmp_path / "m.mlir").write_text(edit(lower_with_constants(jax.jit(function), *inputs).as_text()))
        return open_program(tmp_path / "m.mlir").function()

    return lowered


@pytest.mark.parametrize("case", CASES)
def test_only_a_mistake_is_refused(lowered, case):
    function, others, mistakes = CASES[case]
    assert refused(lowered(function, IDS[:1] if case in TAKE_ONE_INDEX else IDS, *others)) == mistakes


@pytest.mark.parametrize("case", ["plain", "Flax's embedding", "fill", "clip", "-1 skipped"])
def test_an_open_length_changes_nothing(tmp_path, case):
    function, _, mistakes = CASES[case]
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("length"), np.int32)
    (tmp_path / "m.mlir").write_text(jax.export.export(jax.jit(function))(ids).mlir_module())
    assert refused(open_program(tmp_path / "m.mlir").function()) == mistakes


@pytest.mark.parametrize("header", ["@IrToHlo.12 attributes {", '@m attributes {torch.debug_module_name = "Net", '])
def test_a_bare_lookup_from_pytorch_is_no_clip(lowered, header):
    def rename(text):
        return f"module {header}{text.partition('{')[2]}"

    assert refused(lowered(lambda ids, mask: keep(mask, take(ids, mode="clip")), IDS, MASK, edit=rename)) == NO_TOKEN


def test_a_bare_lookup_of_an_unknown_exporter_is_refused_only_in_an_embedding(lowered):
    def unmark(text):
        return re.sub(r'@jit_\S+| {jax.result_info = "\w*"}', "", text)

    assert refused(lowered(lambda ids: take(ids, mode="clip"), IDS, edit=unmark)) == set()
    assert refused(lowered(lambda ids: take(ids, mode="clip") @ MATRIX, IDS, edit=unmark)) == NO_TOKEN


@pytest.mark.parametrize(
    ("dump", "tokens", "vocabulary"),
    [
        ("xla_prefill", "input_20", 90),
        ("hf_mask_and_positions", "input_13", 90),
        ("torchax_hf", "input_31", 90),
        ("jax_prefill", "input_29", 70),
    ],
)
def test_an_exported_decoder_refuses_what_is_no_token(tmp_path, dump, tokens, vocabulary):
    (tmp_path / "m.mlir").write_bytes(lzma.decompress((DUMPS / f"{dump}.mlir.xz").read_bytes()))
    function = open_program(tmp_path / "m.mlir").function()
    weights = {slot.name: Weight.zeros(slot.type) for slot in function.inputs if slot.type.is_inexact}
    assert refused(function.with_defaults(weights), tokens, {-1, 0, vocabulary - 1, vocabulary}) == {-1, vocabulary}


def test_the_refusal_names_the_index_and_the_range(lowered):
    ranges = index_ranges(lowered(CASES["-1 skipped"][0], IDS))
    check_indices(ranges, {"input_0": np.int32([])})
    with pytest.raises(InputError, match="input_0 holds -2, but the table that it indexes takes 0 to 6"):
        check_indices(ranges, {"input_0": np.int32([-1, -2, 6])})
