"""StableHLO modules: read, inspect, verify, run and export."""

import importlib
import os
import sys
from pathlib import Path


def _import_own_packages() -> None:
    """`python -m` puts the working folder first on the path, and users keep a model.py or checkpoints/ there."""
    root = Path(__file__).resolve().parent.parent
    sys.path.insert(0, str(root))
    try:
        for name in ("model", "checkpoints"):
            module = importlib.import_module(name)
            if not Path(module.__file__ or "").resolve().is_relative_to(root / name):
                raise ImportError(f"hloserve needs its own package {name!r}, but {module} was imported first")
    finally:
        sys.path.remove(str(root))


_import_own_packages()
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # Quiets XLA, as `import jax` does only if it comes before jaxlib.
