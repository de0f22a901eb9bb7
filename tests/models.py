"""Small models made by transformers, and ways to get logits out of ours."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
import torch
import transformers

from hloserve.model.decoder import Decoder
from hloserve.model.dense_cache import DenseAttention, DenseCache
from hloserve.model.kernels.xla import XlaLinear
from hloserve.model.rope import rope_table

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then it sleeps. It's 2026: we'll see 12345 more!",
    "日本語のテキストと絵文字 😀🎉 are split over tokens.",
    "def add(a, b):\n    return a + b\n\n\tprint(add(1, 2))  # Привет, мир",
]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class Saved(NamedTuple):
    folder: Path
    reference: transformers.PreTrainedModel

    def logits(self, tokens):
        with torch.no_grad():
            return self.reference(torch.tensor([tokens])).logits[0].float().numpy()

    def greedy(self, prompt, count, vocabulary=None):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1, :vocabulary].argmax()))
        return tokens[len(prompt) :]


def train_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save_tiny(folder, kind="llama", shard="1GB", dtype=torch.float32, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 300}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    config = transformers.AutoConfig.for_model(
        kind, **sizes | heads | {"bos_token_id": 0, "eos_token_id": 1} | settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    with torch.no_grad():  # The usual start, with unit norms and zero biases, would hide mistakes.
        for name, weight in model.named_parameters():
            is_gain = "norm" in name and not kind.startswith("gemma")  # Gemma adds the 1 itself.
            weight.normal_(float(is_gain), 0.3 if weight.ndim == 1 else 1.5 * weight.shape[-1] ** -0.5)
            weight.copy_(weight.to(dtype))
    model.save_pretrained(
        folder,
        max_shard_size=shard,
        state_dict={k: v.to(dtype) for k, v in model.state_dict().items()} if dtype != torch.float32 else None,
    )
    train_tokenizer().save_pretrained(folder)
    return Saved(folder, model)


def dense_logits(checkpoint, tokens):
    """From the model as it is verified: float32, plain XLA and a dense cache."""
    spec, length = checkpoint.spec, len(tokens)
    model = Decoder(spec, {name: jnp.asarray(stored.floats()) for name, stored in checkpoint.tensors.items()})
    empty = jnp.zeros((1, length, spec.kv_heads, spec.head_dim))
    distance = np.subtract.outer(np.arange(length), np.arange(length))
    attends = [
        DenseAttention(
            layer,
            jnp.arange(length),
            layer.rope and jnp.asarray(rope_table(layer.rope, length)),
            np.where((distance >= 0) & (distance < (layer.window or length)), 0, -np.inf).astype(np.float32),
        )
        for layer in spec.layers
    ]

    @jax.jit
    def forward(model, tokens):
        hidden, _ = model(tokens, [DenseCache(empty, empty)] * len(spec.layers), XlaLinear(), attends)
        return model.head(hidden, XlaLinear())

    return np.asarray(forward(model, jnp.array([tokens]))[0])
