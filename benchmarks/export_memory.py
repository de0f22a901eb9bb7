"""The memory and the time that `hloserve export` takes for a random model with Llama-2-7B's layers, in bfloat16."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import transformers
import typer

from benchmarks.random_models import write_checkpoint


def main(layers: int = 32) -> None:
    with tempfile.TemporaryDirectory() as folder:
        size = write_checkpoint(
            Path(folder, "model"), transformers.LlamaConfig(num_hidden_layers=layers, dtype="bfloat16")
        )
        command = [sys.executable, "-m", "hlo.export", f"{folder}/model", f"{folder}/bundle", "--from-pytorch"]
        start, own, resident = time.monotonic(), 0, 0
        with psutil.Popen(command, stdin=subprocess.DEVNULL) as process:
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    memory = process.memory_info()
                    # Mapped files count as shared. The system takes those pages back when it needs them.
                    own, resident = max(own, memory.rss - memory.shared), max(resident, memory.rss)
                time.sleep(0.05)
    print(f"{size / 1e9:.1f} GB of weights in {time.monotonic() - start:.0f} s")
    print(f"Peak: {own / 1e9:.1f} GB of its own memory, and {resident / 1e9:.1f} GB with the files that it maps")


if __name__ == "__main__":
    typer.run(main)
