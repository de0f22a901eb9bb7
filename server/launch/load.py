"""From the sources that the operator names to a ready service: its decoders, its encoders and its modules."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import jax

from hlo.compile.weight_store import WeightStore
from hlo.formats.program import Program
from hlo.run.model import Model
from hloserve.checkpoints.checkpoint import Checkpoint, DerivedModel, EncoderCheckpoint, LanguageModel
from hloserve.checkpoints.sources import choose_tokenizer
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.devices import device_name, own_devices, platform_of
from hloserve.model.errors import InputError
from server.api.adapter_folder import AdapterFolder
from server.api.service import Service
from server.encoders.module_encoder import ModuleEncoder
from server.encoders.plan import EncoderPlan
from server.encoders.runner import start_encoder_runner
from server.encoders.served import ServedEncoder
from server.encoders.whole import WholeRunner
from server.engine.engine import Engine
from server.engine.runners.peers import Peers
from server.engine.runners.runner import Runner
from server.engine.scheduling.timeshare import Timeshare
from server.engine.startup.module_source import WHOLE_OPTIONS, ModuleSource, choose_module, needs_a_step
from server.engine.startup.start import free_memory, start_runner
from server.engine.whole.runner import ModuleRunner
from server.launch.planning import AnyCheckpoint, open_checkpoints, plan_server
from server.launch.settings import Settings
from server.launch.sources import open_sources
from server.modules.register import make_models

logger = logging.getLogger("hloserve")


def load(service: Service, settings: Settings, peers: Peers) -> None:
    sources, programs, batch_axes = open_sources(settings)
    loader = _Loader(service, settings, peers, own_devices(peers.devices)[0], batch_axes)
    service.device = device_name(loader.device)
    checkpoints = open_served_checkpoints(sources, settings)
    modules = [_module_source(program, settings) for program in programs]
    encoders = loader.start_text_models(checkpoints, modules)
    others = [each for each in modules if each not in encoders]
    reasons = loader.start_generating(others) if others and not service.engine else ""
    for module in others:
        loader.serve_tensors(module)
    takes_tokenizer = len(settings.sources) == 1 and bool(encoders)
    _check_outcome(service, settings, reasons, has_step=loader.has_step, takes_tokenizer=takes_tokenizer)
    service.is_loaded = True


def _module_source(program: Program, settings: Settings) -> ModuleSource:
    return ModuleSource(
        program,
        settings.options,
        weights=settings.weights,
        tokenizer=settings.tokenizer,
        is_forced=settings.execute_module,
        inputs=settings.inputs,
    )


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
    """Adds models to a service."""

    service: Service
    settings: Settings
    peers: Peers
    device: jax.Device
    batch_axes: dict[str, int]
    timeshare: Timeshare = field(default_factory=Timeshare)
    memory: int | None = None  # What the encoders leave of the device's.
    has_step: bool = False  # Whether an engine runs a model a token at a time.
    served: set[ModuleSource] = field(default_factory=set)  # The modules that take tensors already.

    def start_text_models(self, checkpoints: list[AnyCheckpoint], modules: list[ModuleSource]) -> list[ModuleSource]:
        """Starts the checkpoints and the modules that are encoders, which share one plan. Returns those modules."""
        is_alone = len(self.settings.sources) == 1
        found = (ModuleEncoder.find(each, self.device, takes_tokenizer=is_alone) for each in modules)
        encoders = [each for each in found if each]
        packed = [each.packed for each in encoders if each.packed]
        self._start_checkpoints([*checkpoints, *packed], is_beside_modules=len(encoders) < len(modules))
        for module in encoders:
            if module.packed:
                self.serve_tensors(module.source, is_fallback=True, has_run=True)
            else:
                encoder, runner = module.text.encoder, WholeRunner(self._whole_model(module.source), module.text)
                served = ServedEncoder(encoder, runner, self.settings.options, self.timeshare)
                self.service.encoders[encoder.name] = served
        return [module.source for module in encoders]

    def _start_checkpoints(self, checkpoints: Sequence[AnyCheckpoint], *, is_beside_modules: bool) -> None:
        if not checkpoints:
            return
        options = self.settings.options
        if is_beside_modules and all(isinstance(each, EncoderCheckpoint) for each in checkpoints):
            options = replace(options, quant=None, dtype=None)  # A module may be a decoder; see `plan_server`.
        server_plan = plan_server(checkpoints, options, platform_of(self.device), free_memory(self.peers))
        if server_plan.shortfall:
            raise InputError(server_plan.shortfall)
        for each in checkpoints:
            if isinstance(plan := server_plan.plans[each.name], EncoderPlan):
                assert isinstance(each, EncoderCheckpoint)
                runner = start_encoder_runner(each, plan, self.device)
                self.service.encoders[each.name] = ServedEncoder(each, runner, options, self.timeshare)
            else:
                assert isinstance(each, Checkpoint)
                self.start_engine(each, plan.memory, server_plan.draft if plan.draft else None)
        self.memory = server_plan.memory - server_plan.total_bytes

    def start_engine(self, model: LanguageModel, memory: int | None, draft: Checkpoint | None = None) -> None:
        """Starts a decoder's engine. Only the first decoder gets the adapters and the draft model."""
        service, options, self.has_step = self.service, self.settings.options, True
        own_options = replace(options, lora={}, draft=None) if service.engine else options
        runner = start_runner(model, own_options, self.peers, memory, draft)
        engine = self._engine(runner, model.name, model.tokenizer)
        if service.engine:
            service.further_engines.append(engine)
        else:
            service.engine, self.peers.on_loss = engine, engine.loop.abandon
            if folder := self.settings.lora_folder:
                if not isinstance(model, Checkpoint):
                    raise InputError(f"--lora-folder is for a listed family, and {model.name} is of none")
                service.adapter_folder = AdapterFolder(Path(folder).resolve(), model)

    def start_generating(self, modules: list[ModuleSource]) -> str:
        """Starts the engine on one of the modules. Returns the reasons if none can generate."""
        service = self.service
        choice = choose_module(modules, self.peers, self._whole_model)
        if isinstance(choice, str):
            service.module = modules[0].summary()
            return choice
        module, model = choice
        service.module = module.summary()
        if isinstance(model, ModuleRunner):
            service.engine = self._engine(model, module.program.source, module.chosen_tokenizer())
        else:
            self.has_step = True
            # This reads all the weights once, which adds nothing to the peak before the engine has its own.
            self.serve_tensors(module, is_fallback=True, has_run=isinstance(model, DerivedModel))
            self.start_engine(model, self.memory)
        return ""

    def serve_tensors(self, module: ModuleSource, *, is_fallback: bool = False, has_run: bool = False) -> None:
        """Serves a module under /v2. `is_fallback` says that the engine serves the same weights.

        `has_run` says that it is known to run on this device.
        """
        if module in self.served:
            return
        service, program, tuning = self.service, module.with_weights(), self.settings.tuning
        if tuning and self.has_step:  # Quantising for faster chat must not move the results of a module beside it.
            tuning = tuning._replace(quant=None)
        is_fallback |= program is not module.program and self.has_step  # It has the weights of --weights.
        store, axis = WeightStore(self.device), self.batch_axes.get(program.name)
        common = program, store, axis, self.settings.options, service.metrics, self.timeshare
        stage = f"runs on {self.device.platform}"
        has_run |= is_fallback and stage in module.memo.outcomes
        models, refused = make_models(*common, is_fallback=is_fallback, has_run=has_run, tuning=tuning)
        if is_fallback and not has_run and program.name in models:
            module.memo.remember(stage, True)
        if not models and not is_fallback:
            raise InputError(f"{program.path}: {next(iter(refused.values()))}{module.remark()}")
        if taken := (models | refused).keys() & (service.models | service.refused).keys():
            raise InputError(f"{program.path} and another module would both be served as {min(taken)}")
        service.models |= models
        service.refused |= refused
        self.served.add(module)

    def _engine(self, runner: Runner, name: str, tokenizer: Tokenizer) -> Engine:
        if self.settings.chat_template and not self.service.engine:
            tokenizer = replace(tokenizer, chat_template=self.settings.chat_template)
        if not tokenizer.backend:
            logger.info("%s has no tokenizer, so it takes token ids and its text is empty. See --tokenizer.", name)
        return Engine.around(runner, name, tokenizer, self.settings.options, self.timeshare)

    def _whole_model(self, module: ModuleSource) -> Model:
        self.serve_tensors(module)
        if not (served := self.service.models.get(name := module.program.name)):
            raise InputError(self.service.refused.get(name, "it has several functions, and none is main"))
        return served.model


def _check_outcome(
    service: Service, settings: Settings, reasons: str, *, has_step: bool, takes_tokenizer: bool
) -> None:
    """Refuses the options that no model has taken. `reasons` says why no module can generate."""
    options = settings.options
    takes_format = service.encoders or (service.models and settings.tuning and settings.tuning.quant)
    has_unused_format = (options.quant or options.dtype) and not takes_format
    if not has_step and (needs_a_step(options) or settings.lora_folder or has_unused_format):
        raise InputError(f"{WHOLE_OPTIONS}. {reasons}".strip())
    if not service.engine and settings.execute_module:
        raise InputError(reasons)
    if not service.engine and settings.chat_template:
        raise InputError(f"--chat-template is for a model that generates. {reasons}".strip())
    if not service.engine and not reasons and settings.tokenizer and not takes_tokenizer:
        raise InputError("--tokenizer is for a decoder, or for a module that is the only SOURCE")
    if not service.engine:
        service.no_engine = reasons or "No SOURCE is a decoder."
