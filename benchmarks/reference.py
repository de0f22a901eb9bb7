"""The float32 log-probabilities from transformers that every runtime's KL divergence is measured against."""

from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from scipy.special import log_softmax

from benchmarks.models import HUB_IDS

CONTEXT = 512
SCORED = slice(CONTEXT // 2, CONTEXT - 1)  # As llama-perplexity does, only tokens with half a context behind them.
_LOWEST = -16  # llama-perplexity leaves out the tokens whose log-probability is below this, and so do we.


@dataclass(frozen=True)
class Reference:
    tokens: np.ndarray  # [chunks, CONTEXT]
    log_probabilities: np.ndarray  # [chunks, scored tokens, vocabulary]

    def divergence(self, logits: np.ndarray) -> float:
        """The mean KL divergence of logits of [chunks, CONTEXT, vocabulary]."""
        exact, other = self.log_probabilities, log_softmax(logits[:, SCORED], axis=-1)
        return float((np.exp(exact) * (exact - other)).sum(-1, where=exact > _LOWEST).mean())

    def write_for_llama_cpp(self, path: Path) -> None:
        """As the file that llama-perplexity takes for --kl-divergence-base, which has 16 bits for each value."""
        rows = self.log_probabilities.reshape(-1, vocabulary := self.log_probabilities.shape[-1])
        highest = rows.max(-1, keepdims=True)
        lowest = np.maximum(rows.min(-1, keepdims=True), highest + _LOWEST)
        scales = (highest - lowest) / 65535
        codes = np.rint(np.maximum(rows - lowest, 0) / scales).astype(np.uint16)
        table = np.hstack(
            [scales.view(np.uint16), lowest.view(np.uint16), np.pad(codes, [(0, 0), (0, vocabulary % 2)])]
        )
        sizes = np.array([CONTEXT, vocabulary, len(self.tokens)], np.int32)
        path.write_bytes(b"_logits_" + sizes.tobytes() + self.tokens.tobytes() + table.tobytes())


def load_reference(size: str, chunks: int, cache: Path) -> Reference:
    """On a chapter of the Python Language Reference. It is computed once."""
    file = cache / f"{size}-reference-{chunks}.npz"
    if not file.exists():
        import torch
        import transformers

        ids = transformers.AutoTokenizer.from_pretrained(HUB_IDS[size]).encode(topics["specialnames"])
        tokens = torch.tensor(ids[: chunks * CONTEXT], dtype=torch.int32).reshape(chunks, CONTEXT)
        model = transformers.AutoModelForCausalLM.from_pretrained(HUB_IDS[size], dtype=torch.float32)
        with torch.no_grad():
            exact = torch.stack([model(row[None]).logits[0, SCORED].log_softmax(-1) for row in tokens])
        np.savez(file, tokens=tokens.numpy(), log_probabilities=exact.numpy())
    return Reference(**np.load(file))
