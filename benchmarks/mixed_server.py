"""One server with a tiny model of every kind: a decoder with two adapters, an embedder, a reranker and modules."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import peft
import transformers

from benchmarks import servers
from tests import encoders, models
from tests.server import scripted

ADAPTERS = ("first", "second")
WIDTH = 64  # Of the module `dense`.


@contextlib.contextmanager
def mixed_server(*options: object) -> Iterator[servers.Server]:
    """Its files are deleted once it is ready, since nothing that it serves may depend on them."""
    with contextlib.ExitStack() as stack:
        with tempfile.TemporaryDirectory() as folder:
            server = stack.enter_context(servers.hloserve(*_write_models(Path(folder)), *options))
        yield server


def _write_models(folder: Path) -> list[object]:
    """Returns the arguments that serve them."""
    transformers.logging.disable_progress_bar()
    tokenizer = scripted.build_tokenizer()
    tokenizer.chat_template = scripted.THINKING
    chat = models.save_tiny(folder / "chat", vocab_size=len(tokenizer), max_position_embeddings=1024)
    tokenizer.save_pretrained(chat.folder)
    for rank, name in enumerate(ADAPTERS, 2):
        config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(chat.reference, config)
        adapted.save_pretrained(folder / name)
        adapted.unload()
    embedder, reranker = encoders.save_encoder(folder / "embedder"), encoders.save_reranker(folder / "reranker")
    encoders.add_modules(embedder.folder, Pooling={"pooling_mode": "mean"}, Normalize=None)

    def module(name: str, function: Callable, shape: tuple, dtype: type = np.float32) -> Path:
        exported = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(shape, dtype))
        (path := folder / f"{name}.bin").write_bytes(exported.serialize())
        return path

    weights = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / 8
    return [
        *(each.folder for each in (chat, embedder, reranker)),
        module("double", lambda x: 2 * x, jax.export.symbolic_shape("n")),
        module("dense", lambda x: jax.nn.gelu(x @ weights), (1, WIDTH)),
        module("loop", lambda n: jax.lax.fori_loop(0, n[0], lambda _, x: jax.lax.cos(x), 1.0), (1,), np.int32),
        *(f"--lora={name}={folder / name}" for name in ADAPTERS),
        "--batch-axis=dense=0",
    ]
