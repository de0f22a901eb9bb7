"""From the sources that the operator names to a ready service: at most one engine, and every module."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from checkpoints.files import local_path
from hlo.llama_source import Examined, choose_tokenizer, examine, open_source
from hlo.program import Program
from hlo.run.arrays import read_inputs
from hlo.run.buckets import find_layout
from hlo.run.executable import Residence
from hlo.run.model import Model, entry_functions, with_fixed_inputs
from hlo.sources import is_program, open_program
from hlo.verified import input_ports, with_checkpoint
from model.devices import device_name, own_devices
from model.errors import InputError, about
from server.api.service import Service
from server.engine.engine import Engine
from server.engine.module_runner import ModuleRunner
from server.engine.peers import Peers
from server.engine.startup import start_runner
from server.modules.served import ServedModel
from server.settings import Settings

logger = logging.getLogger("hloserve")


def load(service: Service, settings: Settings, peers: Peers) -> None:
    checkpoints = [source for source in settings.sources if not is_program(local_path(source))]
    programs = _open_programs([source for source in settings.sources if source not in checkpoints])
    if len(checkpoints) > 1 or (checkpoints and settings.execute_module):
        raise InputError(f"{checkpoints[-1]} is not a module, and one server generates with one model")
    if not programs and (settings.batch_axes or settings.inputs):
        raise InputError("--batch-axis and --inputs go with a module, and no SOURCE is one")
    axes, inputs = _by_model(settings.batch_axes, programs), _by_model(settings.inputs, programs)
    if wrong := [axis for axis in axes.values() if not axis.isdecimal()]:
        raise InputError(f"--batch-axis takes AXIS or MODEL=AXIS, not {wrong[0]}; the models are {', '.join(programs)}")
    device = own_devices(peers.devices)[0]
    service.device = device_name(device)
    if checkpoints:
        _start_tuned(service, checkpoints[0], settings, peers)
    reasons = []
    for name, program in programs.items():
        if name in inputs:
            arrays = read_inputs(local_path(inputs[name]))
            with about(inputs[name]):
                functions = with_fixed_inputs(list(program.functions.values()), arrays)
            program = replace(program, functions={each.name: each for each in functions})
        examined = None if service.engine else examine(program, settings.weights)
        if examined:
            service.module, program = examined.summary(), _with_weights(examined)
        problem = examined and not settings.execute_module and examined.problem()
        is_tuned = bool(examined and not settings.execute_module and not problem)
        if examined and is_tuned:
            _start_tuned(service, examined, settings, peers)
        _add_models(
            service, program, Residence(device), int(axes[name]) if name in axes else None, settings, is_spare=is_tuned
        )
        if examined and settings.execute_module:
            problem = _start_executing(service, examined, settings)
        reasons += [problem] if problem else []
    if not service.engine:
        service.no_engine = " ".join(f"{each.rstrip('.')}." for each in reasons)
        if settings.execute_module or settings.cluster:
            raise InputError(service.no_engine)
        service.no_engine += " With --execute-module, a module generates by itself."
    service.is_loaded = True


def _open_programs(sources: Sequence[str]) -> dict[str, Program]:
    programs: dict[str, Program] = {}
    for program in (open_program(local_path(source)) for source in sources):
        if programs.setdefault(program.name, program) is not program:
            raise InputError(f"{programs[program.name].path} and {program.path} would both be served as {program.name}")
    return programs


def _by_model(values: Sequence[str], names: Collection[str]) -> dict[str, str]:
    """A value without a model's name is for all of them."""
    general, own = {}, {}
    for value in values:
        name, _, rest = value.partition("=")
        if name in names and rest:
            own[name] = rest
        else:
            general = dict.fromkeys(names, value)
    return general | own


def _with_weights(examined: Examined) -> Program:
    program, report, weights = examined.program, examined.report, examined.weights
    if not weights or report.verdict != "match":
        return program
    entry = with_checkpoint(program.function(), report, weights)
    return replace(program, functions={**program.functions, entry.name: entry})


def _start_tuned(service: Service, source: str | Examined, settings: Settings, peers: Peers) -> None:
    checkpoint, _ = open_source(source, settings.weights, settings.tokenizer)
    runner = start_runner(checkpoint, settings.options, peers)
    service.engine = Engine.around(runner, checkpoint.name, checkpoint.tokenizer, settings.options)
    peers.on_loss = service.engine.loop.abandon


def _start_executing(service: Service, examined: Examined, settings: Settings) -> str | None:
    """Returns why it cannot, if so."""
    program, tokenizer = examined.program, choose_tokenizer(examined.tokenizer(), settings.tokenizer)
    if program.name not in service.models:
        return f"{program.path} has several functions, and none is main"
    model = service.models[program.name].model
    try:
        runner = ModuleRunner(
            model, input_ports(model.executables[0].function, examined.report), settings.options, service.device
        )
    except InputError as error:
        return f"{program.path} cannot generate: {error}"
    service.engine = Engine.around(runner, str(program.path), tokenizer, settings.options)
    return None


def _add_models(
    service: Service, program: Program, residence: Residence, axis: int | None, settings: Settings, *, is_spare: bool
) -> None:
    """A module that is `spare` beside the tuned engine is loaded when it is first called, and may be too large."""
    has_entry = program.find_entry() or find_layout(list(program.functions.values()))
    groups = {program.name: entry_functions(program)} if has_entry else {}
    if len(program.functions) > 1:
        groups |= {f"{program.name}.{name}": [function] for name, function in program.functions.items()}
    for name, functions in groups.items():
        model, is_entry = Model(functions, residence), name == program.name
        try:
            if is_entry and not is_spare:
                model.warm_up()
            elif not is_spare or not functions[0].own_dump:  # Converting one takes seconds.
                model.executables[0].check()
        except InputError as error:
            service.refused[name] = str(error)
            continue
        with about(name):
            service.models[name] = ServedModel(
                name, model, axis if is_entry or not has_entry else None, settings.options, service.metrics
            )
    problems = [service.refused[name] for name in groups if name in service.refused]
    if len(problems) == len(groups) and not is_spare:
        raise InputError(f"{program.path}: {problems[0]}")
