"""The soak's second server, and its clients: a derived step, a module of many sizes, and damage to the disk cache."""

import contextlib
import json
import random
import threading
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.soak_clients import Caller, Fault, Question, tensor, text
from hlo.compile.cache import own_files
from tests.hlo.exporters import twisted
from tests.server import scripted

QUESTIONS = 100
LENGTHS = range(8, 208)  # Six times as many as stay compiled, so most come from the disk cache or are tuned anew.
_WIDTH = 16
_PROJECTIONS = np.random.default_rng(0).standard_normal((3, _WIDTH, _WIDTH), np.float32) / 4


def write_modules(folder: Path, context: int) -> list[object]:
    """Returns the arguments that serve them. The language model is of no family, and has a recurrent state."""
    (tokenizer := scripted.build_tokenizer()).save_pretrained(folder / "tokenizer")
    weights = twisted.weights()
    weights |= {"embedding": weights["embedding"][: len(tokenizer)], "head": weights["head"][:, : len(tokenizer)]}

    def forward(tokens: jax.Array) -> jax.Array:
        return twisted.forward(weights, tokens, embedded=lambda x, at: jnp.cumsum(x, 1) / (at[:, None] + 1))

    def attend(x: jax.Array) -> jax.Array:
        q, k, v = (x @ each for each in _PROJECTIONS)
        return jax.nn.softmax(jnp.where(jnp.tri(x.shape[0], dtype=bool), q @ k.T, -jnp.inf)) @ v

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"length, {_WIDTH}"), np.float32)
    return [
        twisted.save(folder / "language.bin", forward, twisted.tokens_of((1, context))),
        twisted.save(folder / "attention.bin", attend, rows),
        f"--tokenizer={folder / 'tokenizer'}",
    ]


def _question(rng: random.Random) -> Question:
    body = {"prompt": text(rng, 40), "max_tokens": 6, "n": rng.choice([1, 2]), "logprobs": 2}
    return Question("/v1/completions", body | {"seed": rng.randrange(10**6), "stream": rng.random() < 0.5})


class DerivedClients(Caller):
    def __init__(self, port: int, cache: Path) -> None:
        super().__init__(port)
        self._cache, self._damaging = cache, threading.Lock()
        self._questions = [_question(random.Random(f"question {index}")) for index in range(QUESTIONS)]
        self.answers = list(map(self.ask, self._questions))

    def mixture(self) -> dict[Callable[[random.Random], str], int]:
        """How many requests each client makes for a thousand to the first server."""
        return {self.repeat: 100, self.ask_anew: 50, self.leave_early: 10, self.attend: 14, self.damage_the_cache: 3}

    def repeat(self, rng: random.Random) -> str:
        index = rng.randrange(QUESTIONS)
        if self.ask(self._questions[index]) != self.answers[index]:
            raise Fault("the derived step gave another answer than when it was quiet")
        return "answered as when quiet"

    def ask_anew(self, rng: random.Random) -> str:
        self.ask(_question(rng))
        return "answered"

    def leave_early(self, rng: random.Random) -> str:
        return self.leave(rng, "/v1/completions", {"prompt": text(rng), "max_tokens": 400, "ignore_eos": True})

    def attend(self, rng: random.Random) -> str:
        x = np.random.default_rng(rng.randrange(10**6)).standard_normal((rng.choice(LENGTHS), _WIDTH), np.float32)
        q, k, v = x.astype(float) @ _PROJECTIONS
        shares = np.tril(np.exp(q @ k.T))
        reply = json.loads(self.expect((200,), "/v2/models/attention/infer", tensor(x.tolist())))
        if not np.allclose(reply["outputs"][0]["data"], (shares / shares.sum(1, keepdims=True) @ v).ravel(), atol=1e-4):
            raise Fault(f"attention over {len(x)} rows differs from NumPy's")
        return "answered as NumPy does"

    def damage_the_cache(self, rng: random.Random) -> str:
        with self._damaging:
            damage(rng.choice(sorted(own_files(self._cache))), rng)
        return "damaged a file of the disk cache"


def damage(file: Path, rng: random.Random) -> None:
    """Flips a bit, cuts the file short, empties it or deletes it. A server that has it mapped keeps what it had."""
    with contextlib.suppress(FileNotFoundError):  # A server removes a file that it finds damaged.
        content = bytearray(file.read_bytes() or b"\0")
        place = rng.randrange(len(content))
        content[place] ^= 1
        if (damaged := rng.choice([content, content[:place], b"", None])) is None:
            file.unlink()
        else:
            (copy := file.with_name("damaged")).write_bytes(damaged)
            copy.replace(file)
