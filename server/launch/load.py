"""From the sources that the operator names to a ready service: its decoders, its encoders and its modules.

The verifier is imported only where it is needed: it brings Flax, which a module from the cache does without.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from checkpoints.checkpoint import Checkpoint, EncoderCheckpoint
from checkpoints.sources import choose_tokenizer
from hlo.compile.weight_store import WeightStore
from hlo.formats.program import Program
from model.devices import device_name, own_devices, platform_of
from model.errors import InputError
from server.api.adapter_folder import AdapterFolder
from server.api.service import Service
from server.encoders.plan import EncoderPlan
from server.encoders.served import ServedEncoder
from server.engine.engine import Engine
from server.engine.module_runner import FAMILY_OPTIONS, needs_family
from server.engine.peers import Peers
from server.engine.startup import free_memory, start_runner
from server.engine.timeshare import Timeshare
from server.launch.planning import AnyCheckpoint, open_checkpoints, plan_server
from server.launch.settings import Settings
from server.launch.sources import open_sources
from server.modules.register import make_models
from server.modules.verdicts import Verdict, recall_verdict, remember_verdict

if TYPE_CHECKING:
    from hlo.verify.source import VerifiedModule


def load(service: Service, settings: Settings, peers: Peers) -> None:
    sources, programs, batch_axes = open_sources(settings)
    loader = _Loader(service, settings, peers, own_devices(peers.devices)[0], batch_axes)
    service.device = device_name(loader.device)
    loader.start_checkpoints(open_served_checkpoints(sources, settings))
    for program in programs:
        if service.engine:
            loader.add_beside_engine(program)
        else:
            loader.try_to_generate(program)
    loader.fall_back()
    _check_outcome(service, settings, loader)
    service.is_loaded = True


def open_served_checkpoints(sources: Sequence[str], settings: Settings) -> list[AnyCheckpoint]:
    """Opens the checkpoints, without reading their weights. --tokenizer is for the first decoder."""
    checkpoints = open_checkpoints(sources, settings.options.revision)
    if taken := settings.options.lora.keys() & {each.name for each in checkpoints[1:]}:
        raise InputError(f"the adapter {min(taken)}: that is another model's name")
    for index, each in enumerate(checkpoints):
        if isinstance(each, Checkpoint):
            if settings.execute_module:
                raise InputError(f"{each.name} is not a module, and with --execute-module only a module generates")
            checkpoints[index] = replace(each, tokenizer=choose_tokenizer(each.tokenizer, settings.tokenizer))
            break
    if settings.cluster and any(isinstance(each, EncoderCheckpoint) for each in checkpoints):
        raise InputError("several processes share a decoder, and an encoder runs in one")
    return checkpoints


@dataclass
class _Loader:
    """Adds models to a service. `try_tuned` and `try_executing` return the reason if the module cannot generate."""

    service: Service
    settings: Settings
    peers: Peers
    device: jax.Device
    batch_axes: dict[str, int]
    timeshare: Timeshare = field(default_factory=Timeshare)
    stores: dict[str, WeightStore] = field(default_factory=dict)
    memory: int | None = None  # What the encoders leave of the device's.
    problems: dict[str, str | None] = field(default_factory=dict)  # Why each module does not generate.
    unmatched: list["VerifiedModule"] = field(default_factory=list)  # Modules that no family stands in for.
    is_executing: bool = False  # Whether a module generates by itself.

    def add_models(self, program: Program, *, is_fallback: bool = False, remark: str = "") -> None:
        service, axis = self.service, self.batch_axes.get(program.name)
        tuning, store = self.settings.tuning, self.store_for(program)
        if tuning and service.engine:  # Quantising for faster chat must not move the results of a module beside it.
            tuning = tuning._replace(quant=None)
        models, refused = make_models(
            program, store, axis, self.settings.options, service.metrics, is_fallback=is_fallback, tuning=tuning
        )
        if not models and not is_fallback:
            raise InputError(f"{program.path}: {next(iter(refused.values()))}{remark}")
        if taken := (models | refused).keys() & (service.models | service.refused).keys():
            raise InputError(f"{program.path} and another module would both be served as {min(taken)}")
        service.models |= models
        service.refused |= refused

    def try_to_generate(self, program: Program) -> None:
        """Serves a module, and starts the engine on it if it matches a family or --execute-module says so."""
        settings = self.settings
        if self.may_remember and (verdict := recall_verdict(program, self.store_for(program), _choices(settings))):
            self.add_models(program)
            return self.record(program, verdict)
        verified = self.verify(program)
        if settings.execute_module:
            self.add_models(verified.with_weights())
            problem = self.try_executing(verified)
        elif (problem := self.try_tuned(verified)) and not settings.cluster:
            self.unmatched.append(verified)
        return self.record(program, Verdict(problem, verified.summary()))

    def fall_back(self) -> None:
        """If no SOURCE is of a known family, the first module that can generates by itself."""
        for verified in self.unmatched:
            if self.service.engine:
                return
            program, failure = verified.program, self.try_executing(verified)
            problem = failure and f"{str(verified.problem()).rstrip('.')}. {failure}"
            self.record(program, verdict := Verdict(problem, verified.summary()))
            store = self.store_for(program)
            if problem and self.may_remember and verified.report.verdict != "match" and store.held:
                remember_verdict(program, store, _choices(self.settings), verdict)

    @property
    def may_remember(self) -> bool:
        return bool(self.settings.tuning) and not self.settings.weights and not self.settings.execute_module

    def record(self, program: Program, verdict: Verdict) -> None:
        self.problems[program.name] = verdict.problem
        if not verdict.problem or not self.service.module:
            self.service.module = verdict.summary

    def verify(self, program: Program) -> "VerifiedModule":
        from hlo.verify.source import verify_for_serving

        settings, options = self.settings, self.settings.options
        return verify_for_serving(program, settings.weights, options.revision, settings.tokenizer, options.max_context)

    def store_for(self, program: Program) -> WeightStore:
        return self.stores.setdefault(program.name, WeightStore(self.device))

    def add_beside_engine(self, program: Program) -> None:
        if self.settings.weights:
            verified = self.verify(program)
            self.add_models(verified.with_weights(), is_fallback=not verified.problem())
        else:
            self.add_models(program)

    def start_checkpoints(self, checkpoints: Sequence[AnyCheckpoint]) -> None:
        if not checkpoints:
            return
        options = self.settings.options
        whole = plan_server(checkpoints, options, platform_of(self.device), free_memory(self.peers))
        if whole.shortfall:
            raise InputError(whole.shortfall)
        for each in checkpoints:
            if isinstance(plan := whole.plans[each.name], EncoderPlan):
                assert isinstance(each, EncoderCheckpoint)
                self.service.encoders[each.name] = ServedEncoder(each, plan, self.device, options, self.timeshare)
            else:
                assert isinstance(each, Checkpoint)
                self.start_tuned(each, plan.memory, whole.draft if plan.draft else None)
        self.memory = whole.memory - whole.total_bytes

    def start_tuned(self, checkpoint: Checkpoint, memory: int | None, draft: Checkpoint | None = None) -> None:
        """Starts a decoder's engine. Only the first decoder gets the adapters and the draft model."""
        service, options = self.service, self.settings.options
        own_options = replace(options, lora={}, draft=None) if service.engine else options
        runner = start_runner(checkpoint, own_options, self.peers, memory, draft)
        engine = Engine.around(runner, checkpoint.name, checkpoint.tokenizer, options, self.timeshare)
        if service.engine:
            service.further_engines.append(engine)
        else:
            service.engine, self.peers.on_loss = engine, engine.loop.abandon
            if folder := self.settings.lora_folder:
                service.adapter_folder = AdapterFolder(Path(folder).resolve(), checkpoint)

    def try_tuned(self, verified: "VerifiedModule") -> str | None:
        from hlo.verify.source import open_source

        if not (problem := verified.problem()):
            self.start_tuned(open_source(verified, tokenizer=self.settings.tokenizer), self.memory)
        remark = f". On the tuned path: {problem}" if verified.report.verdict == "match" else ""
        self.add_models(verified.with_weights(), is_fallback=not problem, remark=remark)
        return problem

    def try_executing(self, verified: "VerifiedModule") -> str | None:
        from server.engine.module_source import run_by_itself

        service, settings, program = self.service, self.settings, verified.program
        if program.name not in service.models:
            return f"{program.path}: {service.refused.get(program.name, 'it has several functions, and none is main')}"
        model = service.models[program.name].model
        try:
            runner = run_by_itself(verified, model, settings.options, service.device, is_forced=settings.execute_module)
        except InputError as error:
            return f"{program.path} cannot generate by itself: {error}"
        tokenizer = choose_tokenizer(verified.tokenizer(), settings.tokenizer)
        service.engine = Engine.around(runner, str(program.path), tokenizer, settings.options, self.timeshare)
        self.is_executing = True
        return None


def _choices(settings: Settings) -> str:
    """The settings on which it depends whether a module generates."""
    return repr((settings.tokenizer, settings.options.max_context, settings.inputs, settings.tuning))


def _check_outcome(service: Service, settings: Settings, loader: _Loader) -> None:
    options, reasons = settings.options, " ".join(f"{x.rstrip('.')}." for x in loader.problems.values() if x)
    takes_format = service.encoders or (service.models and settings.tuning and settings.tuning.quant)
    tunes = needs_family(options) or settings.lora_folder or ((options.quant or options.dtype) and not takes_format)
    if tunes and (loader.is_executing or not service.engine):
        raise InputError(f"{FAMILY_OPTIONS}. {reasons}".strip())
    if not service.engine and settings.execute_module:
        raise InputError(reasons)
    if not service.engine and not reasons and settings.tokenizer:
        raise InputError("--tokenizer is for a decoder, and an encoder needs its own")
    if not service.engine:
        service.no_engine = reasons or "No SOURCE is a decoder."
