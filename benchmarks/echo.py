"""The floor for serving a module: a FastAPI server that doubles a binary tensor with JAX, and echoes JSON."""

import jax
import numpy as np
import typer
import uvicorn
from fastapi import FastAPI, Request, Response

_LENGTH = "inference-header-content-length"

app = FastAPI()
double = jax.jit(lambda x: 2 * x)


@app.get("/health")
async def health() -> None:
    pass


@app.post("/v2/models/{name}/infer")
async def infer(request: Request) -> Response:
    body = await request.body()
    if _LENGTH not in request.headers:
        return Response(body)
    doubled = double(np.frombuffer(body, np.float32, offset=int(request.headers[_LENGTH])))
    return Response(np.asarray(doubled).tobytes(), headers={_LENGTH: "0"})


def main(host: str = "127.0.0.1", port: int = 8000) -> None:
    uvicorn.run(app, host=host, port=port)


if __name__ == "__main__":
    typer.run(main)
