"""sentence-transformers in a process of its own: embeddings_peer.py MODEL BACKEND BATCH THREADS FOLDER.

For each line that it reads, it embeds FOLDER/texts.json into FOLDER/BACKEND.npy, and prints the seconds that took.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

if __name__ == "__main__":
    name, backend, batch, threads, folder = sys.argv[1:]
    torch.set_num_threads(int(threads))
    options = {}
    if backend == "onnx":
        import onnxruntime

        options["session_options"] = session = onnxruntime.SessionOptions()
        session.intra_op_num_threads = int(threads)  # Its default counts the machine's cores, not the container's.
    model = SentenceTransformer(name, backend=backend, device="cpu", model_kwargs=options)
    texts = json.loads(Path(folder, "texts.json").read_text())
    model.encode(texts[:64], batch_size=int(batch))
    print("ready", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        vectors = model.encode(texts, batch_size=int(batch))
        seconds = time.perf_counter() - start
        np.save(Path(folder, f"{backend}.npy"), vectors)
        print(seconds, flush=True)
