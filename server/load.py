"""From the sources that the operator names to a ready service: at most one engine, and every module."""

from dataclasses import dataclass, replace

import jax

from hlo.formats.program import Program
from hlo.run.weight_store import WeightStore
from hlo.verify.source import VerifiedModule, choose_tokenizer, examine, open_source
from hlo.verify.weights import input_ports, with_checkpoint
from model.devices import device_name, own_devices
from model.errors import InputError
from server.api.service import Service
from server.engine.engine import Engine
from server.engine.module_runner import ModuleRunner
from server.engine.peers import Peers
from server.engine.startup import start_runner
from server.modules.register import make_models
from server.settings import Settings
from server.sources import open_sources


def load(service: Service, settings: Settings, peers: Peers) -> None:
    checkpoint, programs, batch_axes = open_sources(settings)
    loader = _Loader(service, settings, peers, own_devices(peers.devices)[0], batch_axes)
    service.device = device_name(loader.device)
    if checkpoint:
        loader.start_tuned(checkpoint)
    try_to_generate = loader.try_executing if settings.execute_module else loader.try_tuned
    reasons = []
    for program in programs:
        if service.engine:
            loader.add_beside_engine(program)
            continue
        examined = examine(program, settings.weights, settings.options.revision)
        if problem := try_to_generate(examined):
            reasons.append(f"{problem.rstrip('.')}.")
        if service.engine or not service.module:
            service.module = examined.summary()
    _check_outcome(service, settings, " ".join(reasons))
    service.is_loaded = True


@dataclass
class _Loader:
    """Both `try_` methods add the module's models, and return why it does not generate, if so."""

    service: Service
    settings: Settings
    peers: Peers
    device: jax.Device
    batch_axes: dict[str, int]

    def add_models(self, program: Program, *, is_spare: bool = False, remark: str = "") -> None:
        service, axis = self.service, self.batch_axes.get(program.name)
        models, refused = make_models(
            program, WeightStore(self.device), axis, self.settings.options, service.metrics, is_spare=is_spare
        )
        if not models and not is_spare:
            raise InputError(f"{program.path}: {next(iter(refused.values()))}{remark}")
        if taken := (models | refused).keys() & (service.models | service.refused).keys():
            raise InputError(f"{program.path} and another module would both be served as {min(taken)}")
        service.models |= models
        service.refused |= refused

    def add_beside_engine(self, program: Program) -> None:
        if self.settings.weights:
            examined = examine(program, self.settings.weights, self.settings.options.revision)
            self.add_models(_with_weights(examined), is_spare=not examined.problem())
        else:
            self.add_models(program)

    def start_tuned(self, source: str | VerifiedModule) -> None:
        settings = self.settings
        checkpoint = open_source(source, tokenizer=settings.tokenizer, revision=settings.options.revision)
        runner = start_runner(checkpoint, settings.options, self.peers)
        self.service.engine = Engine.around(runner, checkpoint.name, checkpoint.tokenizer, settings.options)
        self.peers.on_loss = self.service.engine.loop.abandon

    def try_tuned(self, examined: VerifiedModule) -> str | None:
        if not (problem := examined.problem()):
            self.start_tuned(examined)
        remark = f". On the tuned path: {problem}" if examined.report.verdict == "match" else ""
        self.add_models(_with_weights(examined), is_spare=not problem, remark=remark)
        return problem

    def try_executing(self, examined: VerifiedModule) -> str | None:
        service, settings, program = self.service, self.settings, examined.program
        self.add_models(_with_weights(examined))
        tokenizer = choose_tokenizer(examined.tokenizer(), settings.tokenizer)
        if program.name not in service.models:
            return f"{program.path}: {service.refused.get(program.name, 'it has several functions, and none is main')}"
        model = service.models[program.name].model
        try:
            ports = input_ports(model.executables[0].function, examined.report)
            runner = ModuleRunner(model, ports, settings.options, service.device)
        except InputError as error:
            return f"{program.path} cannot generate: {error}"
        service.engine = Engine.around(runner, str(program.path), tokenizer, settings.options)
        return None


def _with_weights(examined: VerifiedModule) -> Program:
    program, report, weights = examined.program, examined.report, examined.weights
    if not weights or report.verdict != "match":
        return program
    entry = with_checkpoint(program.function(), report, weights)
    return replace(program, functions={**program.functions, entry.name: entry})


def _check_outcome(service: Service, settings: Settings, reasons: str) -> None:
    options = settings.options
    tunes = options.quant or options.dtype or options.lora or options.tensor_parallel > 1
    if tunes and (settings.execute_module or not service.engine):
        raise InputError(
            f"--quant, --dtype, --lora and --tensor-parallel are for a decoder on the tuned path. {reasons}".strip()
        )
    if not service.engine and settings.execute_module:
        raise InputError(reasons)
    if not service.engine:
        service.no_engine = f"{reasons} With --execute-module, a module generates by itself."
