"""Encoders that ship as one function for each length."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import transformers

LENGTHS = (8, 16, 32, 64, 256)
WIDTH, FEED_FORWARD, HEADS, KV_HEADS, HEAD, CLASSES = 352, 960, 8, 2, 44, 8342
MATRICES = {
    "q": (WIDTH, WIDTH),
    "k": (KV_HEADS * HEAD, WIDTH),
    "v": (KV_HEADS * HEAD, WIDTH),
    "o": (WIDTH, WIDTH),
    "up": (FEED_FORWARD, WIDTH),
    "down": (WIDTH, FEED_FORWARD),
}
TABLE = np.float16([-0.06, -0.02, 0.02, 0.06])


def random_indices(layers):
    rng = np.random.default_rng(0)
    shapes = {name: (layers, *shape) for name, shape in MATRICES.items()} | {"head": (CLASSES, WIDTH)}
    return {name: rng.integers(0, 4, shape, np.uint8) for name, shape in shapes.items()}


def _norm(x):
    return x / ((x * x).mean(-1, keepdims=True) + 1e-5) ** 0.5


def _layer(xp, x, bias, weights):
    q, k, v = ((_norm(x) @ weights[name].T).reshape(len(x), -1, HEAD) for name in "qkv")
    k, v = (xp.tile(each, (1, HEADS // KV_HEADS, 1)) for each in (k, v))
    scores = xp.exp(xp.einsum("thd,shd->hts", q, k) / HEAD**0.5 + bias)
    x = x + xp.einsum("hts,shd->thd", scores / scores.sum(-1, keepdims=True), v).reshape(x.shape) @ weights["o"].T
    return x + xp.tanh(_norm(x) @ weights["up"].T) @ weights["down"].T


def reference(indices, ids):
    """In NumPy, on the tokens alone: no padding and no mask."""
    x, table = ids[0].astype(np.float32), TABLE.astype(np.float32)
    for layer in range(len(indices["q"])):
        x = _layer(np, x, 0, {name: table[indices[name][layer]] for name in MATRICES})
    return (_norm(x) @ table[indices["head"]].T)[None]


def _palettised(ids, mask, indices):
    return encode(indices, ids, mask, lambda matrix: jnp.asarray(TABLE, np.float32)[matrix.astype(np.int32)])


def encode(indices, ids, mask, dense):
    """`dense` expands a matrix."""

    def step(x, layer):
        return _layer(jnp, x, (mask[0].astype(np.float32) - 1) * 1e4, jax.tree.map(dense, layer)), None

    x, _ = jax.lax.scan(step, ids[0].astype(np.float32), {name: indices[name] for name in MATRICES})
    return (_norm(x) @ dense(indices["head"]).T)[None].astype(np.float16)


def palettised_module(indices):
    """Public functions L8 to L256, which get their 2-bit weights from one private function."""
    names = sorted(indices)
    types = [f"tensor<{'x'.join(map(str, indices[name].shape))}xui2>" for name in names]
    values, listed = ", ".join(f"%{name}" for name in names), ", ".join(types)
    constants = [
        f'%{n} = stablehlo.constant dense<"0x{indices[n].tobytes().hex()}"> : {t}'
        for n, t in zip(names, types, strict=True)
    ]
    parts = [f"func.func private @weights() -> ({listed}) {{", *constants, f"return {values} : {listed} }}"]
    for length in LENGTHS:
        arguments = [jax.ShapeDtypeStruct(shape, np.float16) for shape in ((1, length, WIDTH), (1, length))]
        weights = {name: jax.ShapeDtypeStruct(each.shape, jnp.uint2) for name, each in indices.items()}
        text = jax.jit(_palettised).lower(*arguments, weights).as_text().replace(" public ", " private ")
        ids, mask, logits = (f"tensor<1x{length}x{rest}f16>" for rest in (f"{WIDTH}x", "", f"{CLASSES}x"))
        parts += [
            *re.sub(r"@(\w+)", rf"@\1_{length}", text).splitlines()[1:-1],
            f"func.func @L{length}(%ids: {ids}, %mask: {mask}) -> {logits} {{",
            f"{values} = call @weights() : () -> ({listed})",
            f"%y = call @main_{length}(%ids, %mask, {values}) : ({ids}, {mask}, {listed}) -> {logits}",
            f"return %y : {logits} }}",
        ]
    return "\n".join(["module {", *parts, "}"])


def write_buckets(folder, function, weights, inputs_for):
    """A bundle of `function(weights, *inputs)`. `inputs_for` has the named inputs of each function."""
    for part in ("functions", "data"):
        (folder / part).mkdir(parents=True)
    for name, weight in weights.items():
        with (folder / "data" / name).open("wb") as file:
            np.save(file, np.asarray(weight))
    for name, inputs in inputs_for.items():
        code = jax.export.export(jax.jit(function, keep_unused=True))(weights, *inputs.values()).mlir_module_serialized
        places = [{"type_": "parameter", "position": -1, "name": each} for each in sorted(weights)]
        places += [{"type_": "input_arg", "position": index, "name": each} for index, each in enumerate(inputs)]
        (folder / f"functions/{name}.bytecode").write_bytes(code)
        (folder / f"functions/{name}.meta").write_text(json.dumps({"input_locations": places}))
    return folder


MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _bert(weights, ids, mask):
    """Each token's embedding, and their mean."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = jax.nn.standardize(x, epsilon=1e-12, algorithm="stable")
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    words, places, kinds = (
        weights[f"embeddings.{each}_embeddings.weight"] for each in ("word", "position", "token_type")
    )
    x = norm(words[ids] + places[: ids.shape[1]] + kinds[0], "embeddings")
    for layer in (f"encoder.layer.{index}" for index in range(6)):
        qkv = (
            linear(x, f"{layer}.attention.self.{each}").reshape(*ids.shape, 12, -1)
            for each in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(*qkv, mask=mask[:, None, None] > 0).reshape(x.shape)
        x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        hidden = jax.nn.gelu(linear(x, f"{layer}.intermediate.dense"), approximate=False)
        x = norm(x + linear(hidden, f"{layer}.output.dense"), f"{layer}.output")
    return x, (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)


def export_minilm(folder, lengths, batch=1):
    """Returns the PyTorch model that the weights came from."""
    model = transformers.AutoModel.from_pretrained(MINILM).eval()
    inputs = {f"L{n}": dict.fromkeys(["input_ids", "attention_mask"], np.ones((batch, n), np.int32)) for n in lengths}
    write_buckets(folder, _bert, {name: each.numpy() for name, each in model.state_dict().items()}, inputs)
    return model
