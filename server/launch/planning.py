"""The memory plan of a server: that of each of its checkpoints, which share one device's memory."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from rich.filesize import decimal

from hloserve.checkpoints.checkpoint import Checkpoint, EncoderCheckpoint, LanguageModel
from hloserve.checkpoints.sources import open_any_checkpoint
from hloserve.model.devices import device_memory, find_devices, platform_of
from hloserve.model.errors import InputError, about
from server.encoders.module_encoder import ModuleEncoder
from server.encoders.plan import EncoderPlan, plan_encoder
from server.engine.options import Options
from server.engine.plan import PROCESS_BYTES, Plan, describe_rows, make_plan
from server.engine.speculation.draft_source import open_draft
from server.engine.startup.module_source import ModuleSource
from server.engine.startup.start import choose_kernels

AnyCheckpoint = Checkpoint | EncoderCheckpoint


@dataclass(frozen=True)
class ServerPlan:
    plans: dict[str, Plan | EncoderPlan]  # By the model's name.
    memory: int
    devices: int
    is_accelerated: bool
    draft: Checkpoint | None = None  # The first decoder's draft model.

    @property
    def total_bytes(self) -> int:
        return sum(plan.total_bytes for plan in self.plans.values())

    @property
    def fits(self) -> bool:
        return self.total_bytes + PROCESS_BYTES <= self.memory

    @property
    def shortfall(self) -> str | None:
        """What does not fit, and what to change."""
        if self.fits:
            return None
        first, *others = self.plans.values()
        if isinstance(first, Plan) and not others:
            return first.shortfall
        sizes = ", ".join(f"{name} ({decimal(plan.total_bytes)})" for name, plan in self.plans.items())
        return (
            f"{decimal(self.memory)} of memory has no room for {sizes}: "
            "serve fewer or smaller models, or quantise the weights with --quant"
        )

    def summary(self) -> dict[str, Any]:
        """The JSON of `plan`: the sizes of all models together, and each limit from the first that has it."""
        models = {name: plan.summary() for name, plan in self.plans.items()}
        whole = {key: value for model in reversed(models.values()) for key, value in model.items()}
        whole |= {key: sum(model[key] for model in models.values()) for key in ("cache", "scratch", "total")}
        weights = sum((plan.weight_bytes for plan in self.plans.values()), Counter[str]())
        whole |= {"weights": dict(weights.most_common()), "memory": self.memory, "fits": self.fits}
        return whole | {"devices": self.devices, "models": models}

    def describe(self) -> str:
        lines = [f"On each of {self.devices} devices:"] if self.devices > 1 else []
        for name, plan in self.plans.items():
            lines += [name, *describe_rows(plan.rows()), ""] if len(self.plans) > 1 else describe_rows(plan.rows())
        place = "The device" if self.is_accelerated or self.devices > 1 else "This machine"
        totals = [
            ("Total", self.total_bytes, f"beside about {decimal(PROCESS_BYTES)} for the process itself"),
            (place, self.memory, "it fits" if self.fits else "it does not fit"),
        ]
        return "\n".join(lines + describe_rows(totals))


def open_checkpoints(
    sources: Sequence[str], revision: str | None, *, needs_weights: bool = True
) -> list[AnyCheckpoint]:
    """Opens each source as a decoder or an encoder. `revision` is that of the first."""
    if repeated := [source for index, source in enumerate(sources) if source in sources[:index]]:
        raise InputError(f"{repeated[0]} is named twice")
    return [
        open_any_checkpoint(source, needs_weights=needs_weights, revision=None if index else revision)
        for index, source in enumerate(sources)
    ]


def plan_module(source: ModuleSource, is_alone: bool) -> LanguageModel | EncoderCheckpoint:
    """The model that would be run for a module, with nothing loaded or compared."""
    if not (encoder := ModuleEncoder.find(source, None, takes_tokenizer=is_alone)):
        return source.to_plan()
    if not encoder.packed:
        raise InputError(f"{source.program.source} would run as the module itself, for which there is no plan")
    return encoder.packed


def plan_ahead(
    checkpoints: Sequence[LanguageModel | EncoderCheckpoint], options: Options, memory: int | None
) -> ServerPlan:
    """The plan for devices like the first one here, or with `memory` for ones that may be elsewhere."""
    if memory is not None and options.device:
        return plan_server(checkpoints, options, options.device, memory, needs_weights=False)
    (device,) = find_devices(options.device)
    own = device_memory(device) // (options.tensor_parallel if device.platform == "cpu" else 1)
    return plan_server(
        checkpoints, options, platform_of(device), own if memory is None else memory, needs_weights=False
    )


def plan_server(
    checkpoints: Sequence[LanguageModel | EncoderCheckpoint],
    options: Options,
    platform: str,
    memory: int,
    *,
    needs_weights: bool = True,
) -> ServerPlan:
    """Divides the memory: each model gets the least that it needs, and the decoders' caches share the rest."""
    decoders = [each for each in checkpoints if not isinstance(each, EncoderCheckpoint)]
    # Beside a decoder, an encoder stays exact: quantising for faster chat must not move the vectors of an index.
    own_options = replace(options, quant=None, dtype=None) if decoders else options
    kernels = choose_kernels(platform, options)
    draft = open_draft(options.draft, decoders[0], needs_weights=needs_weights) if options.draft and decoders else None
    plans: dict[str, Plan | EncoderPlan] = {}
    for each in checkpoints:
        if isinstance(each, EncoderCheckpoint):
            plans[each.name] = plan_encoder(each, own_options, platform)
        else:
            with about(each.name) if len(checkpoints) > 1 else nullcontext():
                plans[each.name] = make_plan(each, options, 0, kernels, draft=draft if each is decoders[0] else None)
    spare = memory - PROCESS_BYTES - sum(plan.total_bytes for plan in plans.values())
    for each in decoders:
        share = PROCESS_BYTES + plans[each.name].total_bytes + spare // len(decoders)
        plans[each.name] = make_plan(each, options, share, kernels, draft=draft if each is decoders[0] else None)
    return ServerPlan(plans, memory, options.tensor_parallel, kernels.is_accelerated, draft)
