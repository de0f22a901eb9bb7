"""What has been found out about a module, kept in the disk cache so that a later start need not do it again."""

import os
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hlo.compile.cache import Cache, as_array
from hlo.compile.digest import digest
from hlo.compile.incremental.obstacle import DerivingFailedError
from hloserve.checkpoints.files import fingerprint
from hloserve.model.errors import InputError, OutOfMemoryError


class Memo:
    """The outcome of each stage: what it found, or the text of its error. Without a key it lasts only for this start.

    It is pickled, and `Cache` trusts only this user's files.
    """

    def __init__(self, key: str | None) -> None:
        self.key, entry = key, Cache().read(key) if key else None
        self.outcomes: dict[str, Any] = pickle.loads(entry["memo"].tobytes()) if entry else {}

    def recall(self, stage: str, find: Callable[[], Any]) -> Any:
        if stage not in self.outcomes:
            try:
                self.remember(stage, find())
            except InputError as error:
                self.remember(stage, error)
                raise
        if isinstance(found := self.outcomes[stage], str):
            raise InputError(found)
        return found

    def remember(self, stage: str, outcome: Any) -> None:
        if isinstance(outcome, OutOfMemoryError | DerivingFailedError):  # Another start may fare better.
            return
        self.outcomes[stage] = str(outcome) if isinstance(outcome, InputError) else outcome
        self._save()

    def forget(self, stage: str) -> None:
        del self.outcomes[stage]
        self._save()

    def _save(self) -> None:
        if self.key:
            Cache().write(self.key, {"memo": as_array(pickle.dumps(self.outcomes))})


def files_key(paths: Iterable[Path], choices: object) -> str | None:
    """Names files, all that folders hold, also behind links, and some choices. None if the files cannot be told."""
    files = list(paths)
    files += [Path(own, name) for path in files for own, _, names in os.walk(path, followlinks=True) for name in names]
    return digest("module", found, choices) if (found := fingerprint(files)) else None
