"""Saves models of several forms with sentence-transformers: save_sentence_transformers.py ENCODER OUT TEXTS_JSON.

Each goes in a folder under OUT, with that library's vectors for the texts in expected.npz, by the prompt's name.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

if __name__ == "__main__":
    encoder, out, texts = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    torch.manual_seed(0)
    width = Transformer(encoder).get_embedding_dimension()
    forms = {
        "every_mode": ([Pooling(width, Pooling.POOLING_MODES, include_prompt=False)], {}),
        "dense": ([Pooling(width, "cls"), Dense(width, 9), Normalize(), Dense(9, 7, False, None)], {}),
        "shortened": ([Pooling(width), Normalize()], {"truncate_dim": 20, "default_prompt_name": "passage"}),
    }
    for name, (modules, options) in forms.items():
        prompts = {"query": "the query: ", "passage": "p "}
        SentenceTransformer(
            modules=[Transformer(encoder, max_seq_length=30), *modules], prompts=prompts, **options
        ).save(str(out / name))
        model = SentenceTransformer(str(out / name))
        np.savez(
            out / name / "expected.npz", default=model.encode(texts), query=model.encode(texts, prompt_name="query")
        )
