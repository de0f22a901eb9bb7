"""The folder from which clients may load adapters."""

from dataclasses import dataclass
from pathlib import Path

from hloserve.checkpoints.checkpoint import Checkpoint
from hloserve.checkpoints.formats import peft
from hloserve.model.errors import about
from hloserve.model.weights.adapters import Adapter
from server.api.errors import FieldError


@dataclass(frozen=True)
class AdapterFolder:
    path: Path  # With its links resolved.
    base: Checkpoint

    def open(self, name: str, source: str) -> Adapter:
        """The adapter at a path, which is absolute or starts from this folder."""
        folder = self.path / source
        if not all(self._holds(folder / file) for file in (peft.CONFIG, peft.WEIGHTS)):
            # The same for every cause, so that it says nothing of what is outside.
            message = f"lora_path must be a folder within --lora-folder that has {peft.CONFIG} and {peft.WEIGHTS}"
            raise FieldError("lora_path", message, "not_found", 404)
        with about(f"the adapter {name}"):
            return peft.open_peft(folder.resolve(), name, self.base)

    def _holds(self, file: Path) -> bool:
        try:
            return file.resolve(strict=True).is_relative_to(self.path) and file.is_file()
        except (OSError, RuntimeError, ValueError):  # It is missing, a loop of links, or no path at all.
            return False
