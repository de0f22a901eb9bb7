"""All that `hloserve serve` is told."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from hlo.compile.options import Tuning
from hloserve.model.errors import InputError
from server import logs
from server.engine.options import INFER_TIMEOUT, Cluster, Options

_LONGEST_TIMEOUT = 1_000_000  # Seconds.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")  # A header may hold a tab, but no other.


@dataclass(frozen=True, kw_only=True)
class Settings:
    sources: tuple[str, ...]
    options: Options = field(default_factory=Options)
    weights: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None  # Its text, for the first decoder.
    lora_folder: str | None = None  # From which clients may load adapters.
    execute_module: bool = False
    tuning: Tuning | None = field(default_factory=Tuning)  # Of modules. None runs them as they are written.
    batch_axes: tuple[str, ...] = ()  # Each is AXIS, or NAME=AXIS.
    inputs: tuple[str, ...] = ()  # Each is FILE, or NAME=FILE.
    cluster: Cluster | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)  # One key on each line.
    share_cache_across_users: bool = False
    allowed_origins: tuple[str, ...] = ()
    infer_timeout: float = INFER_TIMEOUT
    drain_timeout: float = 25  # Inside the 30 seconds that Kubernetes allows by default.
    log_level: logs.Level = "info"
    log_format: logs.Format = "text"

    def __post_init__(self) -> None:
        if self.lora_folder is not None and not (self.lora_folder and Path(self.lora_folder).is_dir()):
            raise InputError(f"--lora-folder must be a folder, and {self.lora_folder!r} is not one")
        if not 0 < self.infer_timeout <= _LONGEST_TIMEOUT:
            raise InputError(
                f"--infer-timeout must be above 0 and at most {_LONGEST_TIMEOUT}, not {self.infer_timeout}"
            )
        if not 0 <= self.drain_timeout <= _LONGEST_TIMEOUT:
            raise InputError(f"--drain-timeout must be between 0 and {_LONGEST_TIMEOUT}, not {self.drain_timeout}")

    @property
    def api_keys(self) -> list[str]:
        return [] if self.api_key is None else read_keys(self.api_key)


def read_keys(text: str) -> list[str]:
    """The API keys in a text, which has one on each line. No other separator would do, since a key may hold any.

    HTTP drops the spaces around a header's value, so they are no part of a key. An error never quotes one.
    """
    keys = [key for line in re.split(r"[\r\n]", text) if (key := line.removeprefix("\N{BOM}").strip())]
    if not keys:
        raise InputError("--api-key or HLOSERVE_API_KEY is empty; give a key, or leave both unset to serve without one")
    if any(map(_CONTROL_CHARACTER.search, keys)):
        raise InputError("--api-key or HLOSERVE_API_KEY has a control character, which no client could send")
    return keys


def read_origin(text: str) -> str:
    """An origin as a browser writes it: in lower case, with no path and no default port."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/?#*@\s]+", origin):
        raise InputError(f"--allow-origin must be like https://example.com or http://localhost:3000, or *, not {text}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))
