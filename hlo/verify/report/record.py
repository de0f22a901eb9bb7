"""The verifier's report, and its form as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from hlo.command import json_safe
from hlo.ir.module import Module
from hlo.verify.finding import Finding
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.stages import Stage
from hlo.verify.report.assumptions import Assumption
from hlo.verify.signature import ROPE_ROLES
from hloserve.model.spec import ModelSpec, plain_arguments


@dataclass(frozen=True)
class Comparison:
    """The measured error of one stage, which stands for all the layers that have the same operations."""

    stage: str
    layers: list[int]  # Those that have exactly these operations.
    error: float
    tolerance: float
    proved: bool = False
    unproved_lines: tuple[int, ...] = ()  # The first and the last, in the first of the layers.


class Witness(Protocol):
    """An input that shows a mismatch. Its arrays are made only when they are asked for."""

    @property
    def stage(self) -> Stage: ...

    def of_stage(self) -> dict[str, np.ndarray]: ...

    def of_module(self) -> list[np.ndarray] | None: ...


@dataclass
class Report:
    """Everything that a verification established. It is filled in as the checks proceed."""

    file: str
    module: Module | None = None
    binding: Binding | None = field(default=None, repr=False)  # With the model that the module was compared with.
    measured: ModelSpec | None = None  # The model that it seems to be.
    family: str | None = None  # What it was checked as.
    has_config: bool = False  # Whether the model was given, and not taken from the module.
    reach: int = 0  # The longest text for which the module itself shows that it is the model.
    comparisons: list[Comparison] = field(default_factory=list)
    round_trip: float | None = None  # The largest error of the Flax model's own module.
    end_to_end: list[Comparison] = field(default_factory=list)
    assumed: list[Assumption] = field(default_factory=list)
    settled: list[str] = field(default_factory=list)  # What need not be assumed, since real values confirm it.
    first_mismatch: Finding | None = None
    witness: Witness | None = field(default=None, repr=False)  # An input that shows it.
    error: str | None = None  # Why the module cannot be checked.
    nearest: "Report | None" = None  # For a module that is no Llama: its check as the family that it is most like.
    same_as: str | None = None  # For a module that is no decoder: the file that it computes the same as.
    input_names: list[str | None] = field(default_factory=list)  # For each argument, the input that callers pass.
    is_proved_the_same: bool = False
    seconds: float = 0.0

    @property
    def verdict(self) -> Literal["match", "mismatch", "error"]:
        if self.first_mismatch:
            return "mismatch"
        return "match" if (self.round_trip is not None or self.same_as) and not self.error else "error"

    @property
    def is_proved(self) -> bool:
        """Whether the match holds for all weights and inputs, under the assumptions."""
        are_stages = all(each.proved for each in self.comparisons)
        return self.verdict == "match" and (self.is_proved_the_same if self.same_as else are_stages)

    @property
    def unknown(self) -> set[str]:
        """The fields of the model that the module takes as arguments, and for which no real value is known."""
        if not self.binding or self.has_config:
            return set()
        ports, fields = self.binding.signature.arguments, {"epsilon": "norm_eps"} | dict.fromkeys(ROPE_ROLES, "rope")
        return {
            fields[x.role] for index, x in enumerate(ports) if x.role in fields and index not in self.binding.weights
        }

    @property
    def rope_layout(self) -> str:
        return "halves" if self.binding and self.binding.signature.rope_on_halves else "pairs"

    @property
    def config(self) -> dict[str, Any] | None:
        """The model and the module's sizes, as the JSON report gives them. A value that is not known is None."""
        if not self.binding:
            return None
        signature = self.binding.signature
        config = plain_arguments(signature.config)
        del config["max_positions"]
        config |= {"rope_stretch": list(config["rope_stretch"]) or None, "rope_layout": self.rope_layout}
        if "rope" in self.unknown or not self.comparisons:
            config.update(rope_theta=None, rope_stretch=None)
        if "norm_eps" in self.unknown or not self.comparisons:
            config["norm_eps"] = None
        sizes = {"batch": signature.batch, "length": signature.length, "slots": signature.slots}
        return config | sizes | {"dtype": self.binding.sizes.precision.name}

    @property
    def arguments(self) -> list[dict[str, str | None]]:
        """The role and type of each of the module's own arguments.

        One that holds several weights has all their roles, with * for the layer in a stack.
        """
        if not self.binding:
            return []
        plain, roles = self.binding.plain, [dict[str, None]() for _ in self.binding.plain.flat.arguments]
        for part, port in zip(plain.arguments, self.binding.signature.arguments, strict=True):
            if port.role and part.whole < len(roles):
                roles[part.whole][port.name] = None

        def joined(names: dict[str, None]) -> str | None:
            is_stack = len({name.split(".")[1] for name in names if name.startswith("layers.")}) > 1
            shown = (".".join(["layers", "*", *name.split(".")[2:]]) if is_stack else name for name in names)
            return ", ".join(dict.fromkeys(shown)) or None

        return [
            {"role": joined(names), "type": str(x.type)} for names, x in zip(roles, plain.flat.arguments, strict=True)
        ]

    def witness_arrays(self) -> tuple[dict[str, np.ndarray], str] | None:
        """An input that shows the mismatch, and what it is an input of."""
        if not self.witness:
            return None
        if self.input_names and (wholes := self.witness.of_module()):
            return {name: x for name, x in zip(self.input_names, wholes, strict=False) if name}, "the module"
        stage = self.witness.stage
        layer = "" if stage.layer is None else f" of layer {stage.layer}"
        return self.witness.of_stage(), f"the {stage.name}{layer} alone, by their roles"

    def to_json(self) -> dict[str, Any]:
        nearest = self.nearest and self.nearest.to_json()
        return {
            "verdict": self.verdict,
            "proved": self.is_proved,
            "file": self.file,
            "sha256": self.module and self.module.sha256,
            "family": self.family,
            "config": self.config,
            "first_mismatch": self.first_mismatch and json_safe(asdict(self.first_mismatch)),
            "error": self.error,
            "nearest": nearest and {key: nearest[key] for key in ("family", "verdict", "first_mismatch", "error")},
            "reach": self.reach if self.verdict == "match" and not self.same_as else None,
            "assumed": [str(assumption) for assumption in self.assumed],
            "settled": self.settled,
            "passes": self.binding.plain.passes if self.binding else [],
            "stages": [json_safe(asdict(comparison)) for comparison in self.comparisons],
            "round_trip_error": self.round_trip,
            "end_to_end": [json_safe(asdict(comparison)) for comparison in self.end_to_end],
            "arguments": self.arguments,
            "seconds": round(self.seconds, 2),
        }
