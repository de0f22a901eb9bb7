"""Measures a device's memory bandwidth, and the engine's speed on it with a model of random weights."""

import math
import queue
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np

from hlo.run.profile import traced_events
from hloserve.model.devices import device_memory
from hloserve.model.spec import ModelSpec, plain_decoder
from hloserve.model.weights.formats import Format
from server.doctor.random_models import random_checkpoint
from server.doctor.report import KernelTime, Report, Speed
from server.engine.engine import Engine
from server.engine.options import Options
from server.engine.request import GenerationError, Request, Token
from server.engine.runners.peers import Peers
from server.engine.startup.start import start_runner

_SUMMED_BYTES = 2**30  # More than any cache holds.
_SUMMED_ROW = 2**14
_ROUNDS = 3
_MANY_STREAMS = 64
_WHOLE_MODEL_MEMORY = 24 * 10**9  # For Llama-3-8B in bfloat16, and the cache of those streams.


def measure_bandwidth(device: jax.Device) -> float:
    """The bytes a second that a sum reads, at best."""
    rows = min(_SUMMED_BYTES, device_memory(device) // 4) // (4 * _SUMMED_ROW)
    data = jnp.ones((rows, _SUMMED_ROW), jnp.float32, device=device)
    add_up = jax.jit(partial(jnp.sum, axis=1))
    # An accelerator takes less time over one sum than the host takes to wait for it.
    sums, seconds = 1 if device.platform == "cpu" else 20, []
    for _ in range(1 + 2 * _ROUNDS):
        start = time.perf_counter()
        jax.block_until_ready([add_up(data) for _ in range(sums)])
        seconds.append(time.perf_counter() - start)
    return sums * data.nbytes / min(seconds)


def time_model(report: Report, device: jax.Device, options: Options, *, format: Format, is_full: bool) -> None:
    """Times one stream. If `is_full`, it also times many, and profiles each."""
    spec, is_cpu = _sample_model(device, is_full=is_full), device.platform == "cpu"
    # The length of each prompt, by the number of streams.
    loads = {1: 64 if is_cpu else 512} | ({_MANY_STREAMS: 2 if is_cpu else 128} if is_full else {})
    new_tokens = 16 if is_cpu else 128
    options = replace(options, max_batch=max(loads), max_context=loads[1] + new_tokens, speculate=False)
    checkpoint = random_checkpoint(spec, format)
    runner = start_runner(checkpoint, options, Peers([device]))
    if runner.facts.kernels != report.kernels:
        report.problems.append(f"a model in {format.name} fell back to {runner.facts.kernels}")
    # A step reads only a row of an embedding that is not also the head.
    step_weights = {name: each for name, each in spec.weights.items() if name != "embedding" or spec.tied_embeddings}
    step_bytes = sum(map(runner.plan.bytes_of, step_weights))
    with Engine.around(runner, checkpoint.name, checkpoint.tokenizer, options) as engine:
        rng = np.random.default_rng(0)
        for streams, length in loads.items():
            load = partial(_Load, engine, rng, streams, length, new_tokens)
            prompt_seconds, step_seconds = map(median, zip(*(load().time() for _ in range(_ROUNDS)), strict=True))
            speed = Speed(
                format=format.name,
                parameters=sum(math.prod(weight.shape) for weight in spec.weights.values()),
                prompt_tokens_per_second=streams * length / prompt_seconds,
                decode_tokens_per_second=streams / step_seconds,
                decode_bytes_per_second=step_bytes / step_seconds,
                streams=streams,
                profile=_profile(load) if is_full else [],
            )
            report.speeds.append(speed)


class _Load:
    """Requests of one size, all submitted at once."""

    def __init__(self, engine: Engine, rng: np.random.Generator, streams: int, length: int, new_tokens: int) -> None:
        self._streams, self._events = streams, queue.SimpleQueue[tuple[int, Token | GenerationError, float]]()
        prompts = rng.integers(engine.limits.vocabulary, size=(streams, length)).tolist()
        requests = [Request(prompt=prompt, max_new_tokens=new_tokens) for prompt in prompts]
        self._submitted = time.perf_counter()
        engine.submit(requests, [partial(self._deliver, stream) for stream in range(streams)])

    def time(self) -> tuple[float, float]:
        """The seconds until every stream has a token, and those of a step while all of them decode."""
        times = [at for stream, at in self._arrivals() if stream == self._streams - 1]
        return times[0] - self._submitted, (times[-1] - times[0]) / (len(times) - 1)

    def _arrivals(self) -> Iterator[tuple[int, float]]:
        """The stream and the time of each token, until the first stream ends. It then waits for the others."""
        ended = 0
        while ended < self._streams:
            stream, event, at = self._events.get()
            if isinstance(event, GenerationError):
                raise event
            if not ended:
                yield stream, at
            ended += bool(event.finish_reason)

    def _deliver(self, stream: int, event: Token | GenerationError) -> None:
        self._events.put((stream, event, time.perf_counter()))


def _profile(load: partial[_Load]) -> list[KernelTime]:
    """The time of each kind of kernel in one whole load, prompts included, slowest first."""
    durations = defaultdict(list)
    for event in traced_events(lambda: load().time()):
        if event.kernel:
            durations[re.sub(r"([._]\d+)+$", "", event.kernel)].append(event.seconds)
    times = [KernelTime(name, len(each), sum(each), median(each)) for name, each in durations.items()]
    return sorted(times, key=lambda each: -each.seconds)


def _sample_model(device: jax.Device, *, is_full: bool) -> ModelSpec:
    """Llama-3-8B, or some of its layers with a small vocabulary."""
    decoder = partial(plain_decoder, hidden_size=4096, heads=32, kv_heads=8, head_dim=128, ffn_size=14336)
    if is_full and device.platform != "cpu" and device_memory(device) >= _WHOLE_MODEL_MEMORY:
        return decoder(layers=32, vocab_size=128256)
    return decoder(layers=2 if device.platform == "cpu" else 8, vocab_size=4096, tied_embeddings=True)
