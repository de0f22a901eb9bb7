"""CTranslate2 in a process of its own, with an interpreter that has it and transformers.

It takes the commands of openvino_peer.py. FORMAT is int8, or float32 since it has no 16-bit products on a CPU.
"""

import json
import sys
import time
from pathlib import Path

import ctranslate2
import numpy as np


def export(hub_id: str, format: str, folder: str) -> None:
    ctranslate2.converters.TransformersConverter(hub_id).convert(folder, quantization=format, force=True)


def serve(folder: str, threads: str) -> None:
    generator = ctranslate2.Generator(folder, intra_threads=int(threads))
    vocabulary = json.loads(Path(folder, "vocabulary.json").read_bytes())
    print("ready", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        prompts, tokens = [[vocabulary[id] for id in each] for each in request["prompts"]], request["max_new_tokens"]
        start = time.perf_counter()
        results = generator.generate_batch(
            prompts,
            min_length=tokens,
            max_length=tokens,
            include_prompt_in_result=False,
            sampling_temperature=request["temperature"],
            sampling_topk=request["top_k"],
            sampling_topp=request["top_p"],
        )
        seconds = time.perf_counter() - start
        if any(len(each.sequences_ids[0]) != tokens for each in results):
            raise RuntimeError("a request ended early")
        print(seconds, flush=True)


def logits(folder: str, tokens: str, out: str) -> None:
    np.save(out, np.array(ctranslate2.Generator(folder).forward_batch(np.load(tokens).tolist())))


if __name__ == "__main__":
    {"export": export, "serve": serve, "logits": logits}[sys.argv[1]](*sys.argv[2:])
