"""From the sources that the operator names to a ready service: its decoders, its encoders and its modules.

The verifier is imported only where it is needed: it brings Flax, which a module from the cache does without.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import jax

from checkpoints.checkpoint import Checkpoint, EncoderCheckpoint
from checkpoints.sources import choose_tokenizer
from hlo.formats.program import Program
from hlo.run.weight_store import WeightStore
from model.devices import device_name, own_devices, platform_of
from model.errors import InputError
from server.api.service import Service
from server.encoders.plan import EncoderPlan
from server.encoders.served import ServedEncoder
from server.engine.engine import Engine
from server.engine.module_runner import ModuleRunner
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
    reasons = []
    for program in programs:
        if service.engine:
            loader.add_beside_engine(program)
            continue
        problem, summary = loader.try_to_generate(program)
        if problem:
            reasons.append(f"{problem.rstrip('.')}.")
        if service.engine or not service.module:
            service.module = summary
    _check_outcome(service, settings, " ".join(reasons))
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
    """Adds models to a service. A `try_` method returns the reason if the module cannot generate text."""

    service: Service
    settings: Settings
    peers: Peers
    device: jax.Device
    batch_axes: dict[str, int]
    timeshare: Timeshare = field(default_factory=Timeshare)
    stores: dict[str, WeightStore] = field(default_factory=dict)
    memory: int | None = None  # What the encoders leave of the device's.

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

    def try_to_generate(self, program: Program) -> Verdict:
        settings, store = self.settings, self.store_for(program)
        is_plain = settings.tuning and not settings.weights and not settings.execute_module
        if is_plain and (verdict := recall_verdict(program, store)):
            self.add_models(program)
            return verdict
        verified = self.verify(program)
        problem = (self.try_executing if settings.execute_module else self.try_tuned)(verified)
        verdict = Verdict(problem, verified.summary())
        if is_plain and verified.report.verdict != "match" and store.held:
            remember_verdict(program, store, verdict)
        return verdict

    def verify(self, program: Program) -> "VerifiedModule":
        from hlo.verify.source import verify_for_serving

        return verify_for_serving(program, self.settings.weights, self.settings.options.revision)

    def store_for(self, program: Program) -> WeightStore:
        return self.stores.setdefault(program.name, WeightStore(self.device))

    def add_beside_engine(self, program: Program) -> None:
        if self.settings.weights:
            verified = self.verify(program)
            self.add_models(_with_weights(verified), is_fallback=not verified.problem())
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

    def try_tuned(self, verified: "VerifiedModule") -> str | None:
        from hlo.verify.source import open_source

        if not (problem := verified.problem()):
            self.start_tuned(open_source(verified, tokenizer=self.settings.tokenizer), self.memory)
        remark = f". On the tuned path: {problem}" if verified.report.verdict == "match" else ""
        self.add_models(_with_weights(verified), is_fallback=not problem, remark=remark)
        return problem

    def try_executing(self, verified: "VerifiedModule") -> str | None:
        from hlo.verify.weights import input_ports

        service, settings, program = self.service, self.settings, verified.program
        self.add_models(_with_weights(verified))
        tokenizer = choose_tokenizer(verified.tokenizer(), settings.tokenizer)
        if program.name not in service.models:
            return f"{program.path}: {service.refused.get(program.name, 'it has several functions, and none is main')}"
        model = service.models[program.name].model
        try:
            ports = input_ports(model.executables[0].function, verified.report)
            runner = ModuleRunner(model, ports, settings.options, service.device)
        except InputError as error:
            return f"{program.path} cannot generate: {error}"
        service.engine = Engine.around(runner, str(program.path), tokenizer, settings.options, self.timeshare)
        return None


def _with_weights(verified: "VerifiedModule") -> Program:
    from hlo.verify.weights import with_checkpoint

    program, report, weights = verified.program, verified.report, verified.weights
    if not weights or report.verdict != "match":
        return program
    entry = with_checkpoint(program.function(), report, weights)
    return replace(program, functions={**program.functions, entry.name: entry})


def _check_outcome(service: Service, settings: Settings, reasons: str) -> None:
    options = settings.options
    takes_format = service.encoders or (service.models and settings.tuning and settings.tuning.quant)
    for_decoder = options.lora or options.draft or options.kv_cache or options.tensor_parallel > 1
    tunes = for_decoder or ((options.quant or options.dtype) and not takes_format)
    if tunes and (settings.execute_module or not service.engine):
        raise InputError(
            "--quant, --dtype, --kv-cache, --draft, --lora and --tensor-parallel are for a decoder on the tuned path; "
            f"any other module takes only --quant q8_0 or bf16, without --no-tune. {reasons}".strip()
        )
    if not service.engine and settings.execute_module:
        raise InputError(reasons)
    if not service.engine and not reasons and settings.tokenizer:
        raise InputError("--tokenizer is for a decoder, and an encoder needs its own")
    if not service.engine:
        service.no_engine = (
            f"{reasons} With --execute-module, a module generates by itself." if reasons else "No SOURCE is a decoder."
        )
