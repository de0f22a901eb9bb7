"""The arguments and options that several commands share."""

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from hlo.command import Dtype, option
from server.engine.options import DEFAULT_SOURCE, KvCache, Quant

Source = Annotated[
    str, typer.Argument(envvar="HLOSERVE_SOURCE", help="A Hugging Face id, a checkpoint, a StableHLO dump or a bundle.")
]
RevisionOption = Annotated[str | None, option("REVISION", "A branch, tag or commit of a model on the hub.")]
QuantOption = Annotated[Quant | None, option("QUANT", "Quantise the matrices.")]
DtypeOption = Annotated[Dtype | None, option("DTYPE", "Convert the matrices. float32 also makes the cache float32.")]
KvCacheOption = Annotated[KvCache | None, option("KV_CACHE", "Quantise the KV cache, which about halves it.")]
DraftOption = Annotated[
    str | None, option("DRAFT", "A smaller model that proposes tokens. The output is the same.", metavar="MODEL")
]
MaxBatch = Annotated[int | None, option("MAX_BATCH", "Requests that run at once.", show_default="16")]
MaxContext = Annotated[int | None, option("MAX_CONTEXT", "Tokens of prompt and output.", show_default="the model's")]
Threads = Annotated[int | None, option("THREADS", "For the CPU kernels.", show_default="one for each usable core")]
TensorParallel = Annotated[int, option("TENSOR_PARALLEL", "Spread the model over this many devices.")]


def sources_or_default(sources: Sequence[str] | None) -> tuple[str, ...]:
    return tuple(sources or [os.environ.get("HLOSERVE_SOURCE") or DEFAULT_SOURCE])
