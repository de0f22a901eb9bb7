"""All that a verification established, and its form as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from hlo.command import json_safe
from hlo.formats.program import Weight
from hlo.ir.module import Module
from hlo.verify.finding import Finding
from hlo.verify.report.assumptions import Assumption
from hlo.verify.signature import ROPE_ROLES, Signature
from model.spec import plain_arguments


@dataclass(frozen=True)
class Comparison:
    stage: str
    layers: list[int]  # Those that have exactly these operations.
    error: float
    tolerance: float


@dataclass
class Report:
    file: str
    module: Module | None = None
    weights: dict[int, Weight] = field(default_factory=dict)  # Those that came with it, by argument.
    signature: Signature | None = None
    precision: str | None = None
    is_bound: bool = False  # Whether the signature's arguments have their roles.
    has_constants: bool = False  # Whether real values have settled its epsilon and RoPE frequencies.
    comparisons: list[Comparison] = field(default_factory=list)
    round_trip: float | None = None  # The largest error of the Flax model's own module.
    lowered: str | None = None  # That module.
    end_to_end: list[Comparison] = field(default_factory=list)
    assumed: list[Assumption] = field(default_factory=list)
    settled: list[str] = field(default_factory=list)
    first_mismatch: Finding | None = None
    error: str | None = None  # Why the module cannot be checked.
    same_as: str | None = None  # For a module that is no Llama: the file that it computes the same as.
    seconds: float = 0.0

    @property
    def verdict(self) -> Literal["match", "mismatch", "error"]:
        if self.first_mismatch:
            return "mismatch"
        return "match" if (self.round_trip is not None or self.same_as) and not self.error else "error"

    @property
    def config(self) -> dict[str, Any] | None:
        """A value that the module takes as an argument is not known, and so is None."""
        if not (signature := self.signature):
            return None
        config = plain_arguments(signature.config)
        del config["max_positions"]
        config["rope_stretch"] = list(config["rope_stretch"]) or None
        config["rope_layout"] = "halves" if signature.halves else "pairs"
        if (signature.find(*ROPE_ROLES) and not self.has_constants) or not self.is_bound:
            config.update(rope_theta=None, rope_stretch=None)
        if (signature.find("epsilon") and not self.has_constants) or not self.is_bound:
            config["norm_eps"] = None
        if not self.is_bound:
            config.update(rope_layout=None, qkv_bias=None)
        sizes = {"batch": signature.batch, "length": signature.length, "slots": signature.slots}
        return config | sizes | {"dtype": self.precision}

    def to_json(self) -> dict[str, Any]:
        ports = self.signature.arguments if self.signature else ()
        return {
            "verdict": self.verdict,
            "file": self.file,
            "sha256": self.module and self.module.sha256,
            "config": self.config,
            "first_mismatch": self.first_mismatch and json_safe(asdict(self.first_mismatch)),
            "error": self.error,
            "assumed": [str(assumption) for assumption in self.assumed],
            "settled": self.settled,
            "stages": [json_safe(asdict(comparison)) for comparison in self.comparisons],
            "round_trip_error": self.round_trip,
            "end_to_end": [json_safe(asdict(comparison)) for comparison in self.end_to_end],
            "arguments": [{"role": port.role and port.name, "type": str(port.type)} for port in ports],
            "seconds": round(self.seconds, 2),
        }
