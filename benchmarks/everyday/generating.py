"""The routes that generate text, beside llama-server on the same file."""

import contextlib
import json
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks import servers
from benchmarks.embeddings import mixed_texts
from benchmarks.everyday.case import Case, Setup
from benchmarks.models import HUB_IDS
from benchmarks.servers import Server
from hloserve.checkpoints.formats.peft import CONFIG, WEIGHTS
from hloserve.checkpoints.matching import name_in_file
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.families.family import Family
from hloserve.model.machine import usable_threads
from hloserve.model.spec import ModelSpec

_TOKENS = 32  # Of an answer.
_CHATML = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ADAPTERS, _RANK = 4, 16

Job = Callable[[Server, int], object]


@contextlib.contextmanager
def _both(setup: Setup, model: str, clients: int, context: int) -> Iterator[Callable[..., Case]]:
    """Starts the two servers. It gives a function that makes a case of a job, or of one for each."""
    file, template = setup.gguf(model), setup.scratch / "chatml.jinja"
    template.write_text(_CHATML)
    sizes = usable_threads(), clients, context
    with (
        servers.hloserve(
            file, "--max-batch", clients, "--max-context", context, "--no-speculate", "--chat-template", template
        ) as ours,
        servers.llama_server(setup.llama_cpp, file, *sizes, "--chat-template-file", template) as theirs,
    ):

        def case(name: str, job: Job, their_job: Job | None = None) -> Case:
            return Case(name, partial(job, ours), "llama-server", partial(their_job or job, theirs))

        for server in (ours, theirs):
            server.complete([1000], 2)
        yield case


def _ask(server: Server, path: str, body: dict[str, Any]) -> bytes:
    with server.post(path, body) as reply:
        return reply.read()


def _batch(clients: int, prompt: int, output: int) -> Job:
    def job(server: Server, round: int) -> None:
        server.time_batch(servers.random_prompts(random.Random(f"{prompt} {round}"), clients, prompt), output)

    return job


def _questions(topic: str) -> Callable[[int], str]:
    """A question for each round. It starts differently, so that the prefix cache has little of it."""
    return lambda round: f"{topic} {round}. Write a long story about a lighthouse keeper."


def _story(round: int) -> str:
    """A text that the model goes on with for longer than an answer, even without a chat template."""
    return f"Chapter {round}. Once upon a time, there was a lighthouse keeper who"


def _chat(topic: str, **fields: Any) -> Job:
    def job(server: Server, round: int) -> None:
        messages = [{"role": "user", "content": _questions(topic)(round)}]
        body = {"messages": messages, "max_tokens": _TOKENS, "temperature": 0} | fields
        reply = _ask(server, "/v1/chat/completions", body)
        if b'"finish_reason":"length"' not in reply.replace(b" ", b""):
            raise RuntimeError(f"the answer ended early: {reply[-500:]!r}")

    return job


def _schema(fields: int, round: int) -> dict[str, Any]:
    """A new one for each round, so that compiling it counts. No instance has fewer tokens than an answer."""
    kinds = [{"enum": [f"a long choice, the {each}th" for each in range(20)]}, {"type": "integer"}, {"type": "string"}]
    properties = {f"field_{round}_{index}": kinds[index % 3] for index in range(fields)}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}


def routes(setup: Setup) -> Iterator[Case]:
    def native(server: Server, round: int) -> None:
        _ask(server, "/generate", {"inputs": _story(round), "parameters": {"max_new_tokens": _TOKENS}})

    def their_native(server: Server, round: int) -> None:
        _ask(server, "/completion", {"prompt": _story(round), "n_predict": _TOKENS, "temperature": 0})

    def messages(server: Server, round: int) -> None:
        turns = [{"role": "user", "content": _questions("Messages")(round)}]
        _ask(server, "/v1/messages", {"model": "any", "messages": turns, "max_tokens": _TOKENS, "temperature": 0})

    def responses(server: Server, round: int) -> None:
        body = {"input": _questions("Responses")(round), "max_output_tokens": _TOKENS, "temperature": 0}
        _ask(server, "/v1/responses", body)

    def structured(fields: int, server: Server, round: int) -> None:
        _chat(f"Schema {fields}", response_format=_schema(fields, round))(server, round)

    def tokenize(body: dict[str, Any], server: Server, _: int) -> None:
        _ask(server, "/tokenize", body)

    with _both(setup, "135M-q8_0", 2, 1024) as case:
        yield case("`/v1/completions`, 1 token", _batch(1, 1, 1))
        yield case("`/generate`", native, their_native)
        yield case("`/v1/chat/completions`, streamed", _chat("Chat", stream=True))
        yield case("`/v1/messages`", messages)
        yield case("`/v1/responses`", responses)
        for top in (1, 20):
            yield case(f"Log-probabilities, the top {top}", _chat(f"Top {top}", logprobs=True, top_logprobs=top))
        for fields in (6, 300):
            yield case(f"Structured output, a new schema of {fields} fields", partial(structured, fields))
        for text in (mixed_texts(1)[0], " ".join(mixed_texts(50))):
            sides = {"inputs": text}, {"content": text, "with_pieces": True}
            yield case(f"`/tokenize`, {len(text.split()):,} words", *(partial(tokenize, each) for each in sides))


def loads(setup: Setup) -> Iterator[Case]:
    with _both(setup, "135M-q8_0", 64, 128) as case:
        yield case("64 clients, 16 tokens in and 16 out", _batch(64, 16, 16))
    with _both(setup, "shallow-q8_0", 1, 16_128) as case:
        yield case("16,000 tokens in and 64 out, 2 layers", _batch(1, 16_000, 64))


def _write_adapter(folder: Path, spec: ModelSpec, seed: int) -> Path:
    """A random one, for every matrix of every layer."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, weight in spec.weights.items():
        if name.startswith("layers.") and len(weight.shape) == 2:
            module = "base_model.model." + name_in_file(name, Family.weight_names).removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = rng.standard_normal((_RANK, weight.shape[1]), np.float32) / 100
            tensors[f"{module}.lora_B.weight"] = rng.standard_normal((weight.shape[0], _RANK), np.float32) / 100
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}))
    return folder


def adapters(setup: Setup) -> Iterator[Case]:
    """Eight clients on four adapters. A server that has none takes their names for its base model's."""

    def job(server: Server, prompt: int, output: int, round: int) -> None:
        prompts = servers.random_prompts(random.Random(f"{prompt} {round}"), 8, prompt)
        names = [f"adapter{index % _ADAPTERS}" for index in range(len(prompts))]
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(lambda own, name: server.complete(own, output, model=name), prompts, names))

    for size, workloads in (("135M", [(100, 1), (1, 32)]), ("1.7B", [(1, 8)])):
        spec = open_checkpoint(HUB_IDS[size]).spec
        folders = [_write_adapter(setup.scratch / f"{size}-{seed}", spec, seed) for seed in range(_ADAPTERS)]
        lora = [f"--lora=adapter{index}={folder}" for index, folder in enumerate(folders)]
        common = [HUB_IDS[size], "--quant", "q4_0", "--max-context", 256, "--no-speculate"]
        with servers.hloserve(*common, *lora) as adapted, servers.hloserve(*common) as base:
            for prompt, output in workloads:
                name = f"LoRA, {size}-q4_0, {prompt} in and {output} out"
                yield Case(
                    name, partial(job, adapted, prompt, output), "No adapters", partial(job, base, prompt, output)
                )


GROUPS = routes, loads, adapters
