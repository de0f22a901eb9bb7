"""`hloserve generate`."""

from typing import Annotated

import typer

from hlo.command import DeviceOption, TokenizerOption, WeightsOption
from server.cli.options import (
    DraftOption,
    DtypeOption,
    KvCacheOption,
    QuantOption,
    RevisionOption,
    Source,
    TensorParallel,
    Threads,
)
from server.engine.options import DEFAULT_SOURCE


def generate(
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    source: Source = DEFAULT_SOURCE,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, show_default="100")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    weights: WeightsOption = None,
    tokenizer: TokenizerOption = None,
    revision: RevisionOption = None,
    quant: QuantOption = None,
    dtype: DtypeOption = None,
    kv_cache: KvCacheOption = None,
    draft: DraftOption = None,
    threads: Threads = None,
    device: DeviceOption = None,
    tensor_parallel: TensorParallel = 1,
) -> None:
    """Stream a continuation of a prompt to the terminal."""
    from server.engine.engine import Engine

    with Engine(
        source,
        weights=weights,
        tokenizer=tokenizer,
        quant=quant,
        dtype=dtype,
        threads=threads,
        kv_cache=kv_cache,
        draft=draft,
        device=device,
        tensor_parallel=tensor_parallel,
        revision=revision,
        max_batch=1,
    ) as engine:
        for token in engine.stream(
            prompt, max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        ):
            print(token.text, end="", flush=True)
    print()
