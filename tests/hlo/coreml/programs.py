"""Core ML programs made with coremltools' builder, and written out as Apple's compiler writes them."""

import logging

import numpy as np
import torch

from tests import models
from tests.hlo import encoders

logging.getLogger("coremltools").setLevel(logging.ERROR)

from coremltools import target  # noqa: E402
from coremltools.converters.mil import Builder as mb  # noqa: E402, N813
from coremltools.converters.mil.mil import Function, get_new_symbol, types  # noqa: E402
from coremltools.libmilstoragepython import _BlobStorageWriter  # noqa: E402

FLEXIBLE = (
    "[FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>, tuple<string, dict<string, "
    'list<tensor<int32, [2]>, ?>>>>((("DefaultShapes", {{"mask", [1, 1, 1, 1]}, {"input_ids", [1, 1]}}), ("RangeDims", '
    '{{"mask", [[1, 1], [1, 1], [1, 40], [1, 40]]}, {"input_ids", [[1, 1], [1, 40]]}})))]'
)


def build(body, **inputs):
    with Function(inputs, opset_version=target.iOS18) as function:
        function.set_outputs([body(*function.inputs.values())])
    return function


def _type(type):
    if types.is_state(type):
        return f"state<{_type(type.wrapped_type())}>"
    if not types.is_tensor(type):
        return "string" if types.is_str(type) else types.builtin_to_string(type)
    sizes = ", ".join(str(size) if str(size).isdigit() else "?" for size in type.get_shape())
    return f"tensor<{_type(type.get_primitive())}, [{sizes}]>"


def _written(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    return f'"{value}"' if isinstance(value, str) else value.hex() if isinstance(value, float) else str(value).lower()


def write_program(folder, functions, attributes=""):
    """Equal weights are stored once."""
    (folder / "weights").mkdir(parents=True)
    writer, offsets = _BlobStorageWriter(str(folder / "weights/weight.bin")), {}

    def constant(var):
        element, value = _type(var.dtype), np.asarray(var.val)
        if value.size < 10 or element in ("int32", "bool"):
            return _written(value.tolist())
        if (key := (element, value.tobytes())) not in offsets:
            data = value.ravel().view(np.uint16) if element == "fp16" else value.ravel()
            offsets[key] = getattr(writer, f"write_{element.replace('fp32', 'float')}_data")(data)
        return f'BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64({offsets[key]}))'

    lines = ["program(1.3)", '[buildInfo = dict<string, string>({{"coremlc-version", "0"}})]', "{"]
    for name, function in functions.items():
        inputs = ", ".join(f"{_type(var.sym_type)} {key}" for key, var in function.inputs.items())
        lines.append(f"func {name}<ios18>({inputs}) {attributes} {{")
        for op in function.operations:
            (result,) = op.outputs
            head, tail = f"{_type(result.sym_type)} {result.name} =", f'name = string("{op.name}")'
            if op.op_type == "const":
                lines.append(f"{head} const()[{tail}, val = {_type(result.sym_type)}({constant(result)})];")
            elif op.op_type == "coreml_update_state":
                lines.append(f"write_state(data = {op.value.name}, input = {op.state.name})[{tail}];")
                lines.append(f"{head} read_state(input = {op.state.name})[{tail}];")
            else:
                named = {
                    key: f"({', '.join(each.name for each in var)})" if isinstance(var, tuple | list) else var.name
                    for key, var in op.inputs.items()
                }
                lines.append(f"{head} {op.op_type}({', '.join(map(' = '.join, named.items()))})[{tail}];")
        lines.append(f"}} -> ({function.outputs[0].name});")
    (folder / "model.mil").write_text("\n".join([*lines, "}\n"]))
    return folder


def narrow(array, element):
    return array.astype(types.nptype_from_builtin(types.string_to_builtin(element)))


def quantise(weight, block=32):
    """int4 with a float16 scale for each block."""
    blocks = weight.reshape(len(weight), -1, block)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scales = (peaks / -8).astype(np.float16)
    with np.errstate(all="ignore"):
        codes = np.nan_to_num(np.rint(blocks / scales)).clip(-8, 7).astype(np.int8)
    return codes.reshape(weight.shape), scales[..., 0]


def _norm(x, weight=None):
    mean = mb.reduce_mean(x=mb.pow(x=x, y=np.float16(2)), axes=[-1], keep_dims=True)
    normed = mb.mul(x=x, y=mb.rsqrt(x=mb.add(x=mean, y=np.float16(1e-5))))
    return normed if weight is None else mb.mul(x=normed, y=weight)


def write_llama(folder, block=32, has_state=True):
    """llama.mlmodelc, with a stacked cache as any state. Returns transformers' model with the same rounded weights."""
    saved = models.save_tiny(folder / "hf", num_key_value_heads=4, rms_norm_eps=1e-5, tie_word_embeddings=True)
    stored = {}
    for name, weight in saved.reference.model.named_parameters():
        stored[name] = quantise(weight.detach().numpy(), block) if weight.ndim == 2 else weight.detach().half().numpy()
        weight.data = torch.tensor(
            stored[name][0] * stored[name][1].astype("f4").repeat(block, 1) if weight.ndim == 2 else stored[name]
        ).float()

    def matrix(name):
        return mb.constexpr_blockwise_shift_scale(data=narrow(stored[name][0], "int4"), scale=stored[name][1])

    def llama(mask, ids, keys=None, values=None):
        end, length = mb.gather(x=mb.shape(x=mask), indices=3), mb.gather(x=mb.shape(x=ids), indices=1)
        past = mb.sub(x=end, y=length)
        positions = mb.cast(x=mb.expand_dims(x=mb.range_1d(start=past, end=end, step=1), axes=[1]), dtype="fp16")
        angles = mb.matmul(x=positions, y=np.float16(10000 ** -np.arange(0, 1, 1 / 8))[None])
        angles = mb.concat(values=[angles, angles], axis=-1)
        cos, sin, table = mb.cos(x=angles), mb.sin(x=angles), matrix("embed_tokens.weight")

        def rotate(x):
            first, second = (
                mb.slice_by_index(x=x, begin=[0, 0, 0, at], end=[0, 0, 0, at + 8], end_mask=[True, True, True, False])
                for at in (0, 8)
            )
            turned = mb.concat(values=[mb.mul(x=second, y=np.float16(-1)), first], axis=-1)
            return mb.add(x=mb.mul(x=x, y=cos), y=mb.mul(x=turned, y=sin))

        def remember(state, layer, new):
            if not has_state:
                return new
            masks = {"end_mask": [False, True, True, False, True], "squeeze_mask": [True, False, False, False, False]}
            begin, stop = (mb.concat(values=[layer, 0, 0, at, 0], axis=0) for at in (past, end))
            whole = mb.slice_update(x=mb.read_state(input=state), update=new, begin=begin, end=stop, **masks)
            whole = mb.coreml_update_state(state=state, value=whole)
            return mb.slice_by_index(x=whole, begin=[layer, 0, 0, 0, 0], end=stop, **masks)

        x = mb.gather(x=table, indices=ids)
        for layer in range(2):

            def linear(x, name, layer=layer):
                return mb.linear(
                    x=x, weight=matrix(f"layers.{layer}.{name}_proj.weight"), name=f"{name.partition('.')[2]}{layer}"
                )

            normed = _norm(x, stored[f"layers.{layer}.input_layernorm.weight"])
            q, k, v = (
                mb.transpose(
                    x=mb.reshape(x=linear(normed, f"self_attn.{each}"), shape=[1, -1, 4, 16]), perm=[0, 2, 1, 3]
                )
                for each in "qkv"
            )
            mixed = mb.scaled_dot_product_attention(
                query=rotate(q), key=remember(keys, layer, rotate(k)), value=remember(values, layer, v), attn_mask=mask
            )
            mixed = mb.reshape(x=mb.transpose(x=mixed, perm=[0, 2, 1, 3]), shape=[1, -1, 64])
            x = mb.add(x=x, y=linear(mixed, "self_attn.o"))
            normed = _norm(x, stored[f"layers.{layer}.post_attention_layernorm.weight"])
            gated = mb.mul(
                x=mb.silu(x=linear(normed, "mlp.gate"), name=f"activation{layer}"), y=linear(normed, "mlp.up")
            )
            x = mb.add(x=x, y=linear(gated, "mlp.down"))
        return mb.linear(x=_norm(x, stored["norm.weight"]), weight=table, name="logits")

    length = get_new_symbol()
    inputs = {
        "mask": mb.TensorSpec((1, 1, length, get_new_symbol()), types.fp16),
        "input_ids": mb.TensorSpec((1, length), types.int32),
    }
    states = {name: mb.StateTensorSpec((2, 1, 4, 40, 16), types.fp16) for name in ("keys", "values")}
    write_program(
        folder / "llama.mlmodelc", {"main": build(llama, **inputs, **(states if has_state else {}))}, FLEXIBLE
    )
    return saved


def llama_inputs(tokens, past=0, mask="mask"):
    hidden = np.triu(np.full((1, 1, len(tokens), past + len(tokens)), -np.inf, np.float16), past + 1)
    return {mask: hidden, "input_ids": np.int32([tokens])}


def write_encoder(folder, indices):
    """The encoder of `encoders`, with a function for each length."""

    def linear(x, matrix, **name):
        weight = mb.constexpr_lut_to_dense(indices=narrow(matrix, "uint2"), lut=encoders.TABLE.reshape(1, 1, 4, 1))
        return mb.linear(x=x, weight=weight, **name)

    def encoder(x, mask):
        length = mask.shape[1]
        bias = mb.mul(x=mb.sub(x=mask, y=np.float16(1)), y=np.float16(1e4))
        for layer in range(len(indices["q"])):
            own = {name: indices[name][layer] for name in encoders.MATRICES}
            q, k, v = (
                mb.transpose(
                    x=mb.reshape(x=linear(_norm(x), own[name]), shape=[length, -1, encoders.HEAD]), perm=[1, 0, 2]
                )
                for name in "qkv"
            )
            k, v = (mb.tile(x=each, reps=[encoders.HEADS // encoders.KV_HEADS, 1, 1]) for each in (k, v))
            scores = mb.add(
                x=mb.mul(x=mb.matmul(x=q, y=k, transpose_y=True), y=np.float16(encoders.HEAD**-0.5)), y=bias
            )
            mixed = mb.transpose(x=mb.matmul(x=mb.softmax(x=scores), y=v), perm=[1, 0, 2])
            x = mb.add(x=x, y=linear(mb.reshape(x=mixed, shape=[1, length, -1]), own["o"]))
            x = mb.add(x=x, y=linear(mb.tanh(x=linear(_norm(x), own["up"])), own["down"]))
        return linear(_norm(x), indices["head"], name="logits")

    functions = {
        f"L{n}": build(
            encoder, ids=mb.TensorSpec((1, n, encoders.WIDTH), types.fp16), mask=mb.TensorSpec((1, n), types.fp16)
        )
        for n in encoders.LENGTHS
    }
    return write_program(folder, functions)
