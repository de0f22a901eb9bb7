"""What carrying tensors to a module and back costs. The module only doubles its input."""

import json
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from benchmarks import servers
from benchmarks.everyday.case import Case, Setup
from benchmarks.modules import bare_caller

_SHAPES = {"row": (1, 384), "images": (8, 3, 224, 224)}


def tensors(setup: Setup) -> Iterator[Case]:
    def as_json(server: servers.Server, name: str, body: bytes, _: int) -> None:
        with server.post(f"/v2/models/{name}/infer", body) as reply:
            reply.read()

    def codec(body: bytes, _: int) -> None:
        json.dumps(np.array(json.loads(body)["inputs"][0]["data"], np.float32).tolist())

    arrays = {name: np.random.default_rng(0).standard_normal(shape, np.float32) for name, shape in _SHAPES.items()}
    for name, array in arrays.items():
        (setup.scratch / f"{name}.mlir").write_text(jax.jit(lambda x: 2 * x).lower(array).as_text())
    with servers.hloserve(*(setup.scratch / f"{name}.mlir" for name in arrays)) as server, servers.echo() as echo:
        for name, array in arrays.items():
            size = f"{array.size:,} numbers"
            ours, floor = (bare_caller(each.port, name, {"input_0": array}) for each in (server, echo))
            yield Case(f"Binary tensors, {size}", lambda _, call=ours: call(), "FastAPI", lambda _, call=floor: call())

            tensor = {"name": "input_0", "datatype": "FP32", "shape": array.shape, "data": array.ravel().tolist()}
            body = json.dumps({"inputs": [tensor]}).encode()

            def echoed(round: int, name: str = name, body: bytes = body) -> None:
                as_json(echo, name, body, round)
                codec(body, round)

            yield Case(f"JSON tensors, {size}", partial(as_json, server, name, body), "FastAPI and `json`", echoed)


GROUPS = (tensors,)
