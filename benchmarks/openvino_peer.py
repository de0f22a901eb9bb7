"""OpenVINO in a process of its own, with an interpreter that has openvino-genai and optimum-intel[nncf].

openvino_peer.py export HUB_ID FORMAT FOLDER    FORMAT is int4, int8 or fp16
openvino_peer.py serve FOLDER THREADS           for each line of JSON, generates and prints the seconds that took
openvino_peer.py logits FOLDER TOKENS.npy OUT.npy
"""

import json
import sys
import time

import numpy as np
import openvino


def export(hub_id: str, format: str, folder: str) -> None:
    import transformers
    from openvino_tokenizers import convert_tokenizer
    from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig

    config = transformers.AutoConfig.from_pretrained(hub_id)
    # The default group of 128 is halved for a width that it does not divide. The head is in 4 bits too, as in q4_0.
    group = 128 if config.hidden_size % 128 == 0 else 64
    compression = {
        "int4": OVWeightQuantizationConfig(bits=4, group_size=group, all_layers=True),
        "int8": OVWeightQuantizationConfig(bits=8),
        "fp16": None,
    }[format]
    model = OVModelForCausalLM.from_pretrained(
        hub_id,
        export=True,
        compile=False,
        load_in_8bit=False if format == "fp16" else None,
        quantization_config=compression,
    )
    (model.half() if format == "fp16" else model).save_pretrained(folder)
    parts = convert_tokenizer(transformers.AutoTokenizer.from_pretrained(hub_id), with_detokenizer=True)
    for name, part in zip(("tokenizer", "detokenizer"), parts, strict=True):
        openvino.save_model(part, f"{folder}/openvino_{name}.xml")


def serve(folder: str, threads: str) -> None:
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 1024  # A GB, and a whole prefill in one step.
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", {"INFERENCE_NUM_THREADS": int(threads)})
    print("ready", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        prompts = [openvino.Tensor(np.array([each], np.int64)) for each in request.pop("prompts")]
        config = genai.GenerationConfig(do_sample=True, **request)
        start = time.perf_counter()
        results = pipeline.generate(prompts, [config] * len(prompts))
        seconds = time.perf_counter() - start
        if any(len(each.m_generation_ids[0]) != config.max_new_tokens for each in results):
            raise RuntimeError("a request ended early")
        print(seconds, flush=True)


def logits(folder: str, tokens: str, out: str) -> None:
    request = openvino.Core().compile_model(f"{folder}/openvino_model.xml", "CPU").create_infer_request()
    results = []
    for row in np.load(tokens).astype(np.int64)[:, None]:
        request.reset_state()
        feed = {"input_ids": row, "attention_mask": np.ones_like(row), "position_ids": np.arange(row.size)[None]}
        results.append(request.infer(feed | {"beam_idx": np.zeros(1, np.int32)})["logits"][0])
    np.save(out, np.stack(results))


if __name__ == "__main__":
    {"export": export, "serve": serve, "logits": logits}[sys.argv[1]](*sys.argv[2:])
