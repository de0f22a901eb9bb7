"""From the sources that the operator names to a ready service: at most one engine, and every module."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from checkpoints.files import local_path
from hlo.llama_source import Examined, choose_tokenizer, examine, open_source
from hlo.program import Program
from hlo.run.arrays import read_inputs
from hlo.run.model import with_fixed_inputs
from hlo.run.residence import Residence
from hlo.sources import is_program, open_program
from hlo.verified import input_ports, with_checkpoint
from model.devices import device_name, own_devices
from model.errors import InputError, about
from server.api.service import Service
from server.engine.engine import Engine
from server.engine.module_runner import ModuleRunner
from server.engine.peers import Peers
from server.engine.startup import start_runner
from server.modules.register import make_models
from server.settings import Settings


def load(service: Service, settings: Settings, peers: Peers) -> None:
    checkpoints = [source for source in settings.sources if not is_program(local_path(source))]
    programs = _open_programs([source for source in settings.sources if source not in checkpoints])
    if len(checkpoints) > 1 or (checkpoints and settings.execute_module):
        raise InputError(f"{checkpoints[-1]} is not a module, and one server generates with one model")
    if not programs and (settings.batch_axes or settings.inputs):
        raise InputError("--batch-axis and --inputs go with a module, and no SOURCE is one")
    axes = _by_model("--batch-axis", settings.batch_axes, programs, str.isdecimal)
    inputs = _by_model("--inputs", settings.inputs, programs, lambda file: "=" not in file or local_path(file).exists())
    device = own_devices(peers.devices)[0]
    service.device = device_name(device)
    if checkpoints:
        _start_tuned(service, checkpoints[0], settings, peers)
    reasons = []
    for name, program in programs.items():
        program = _with_inputs(program, inputs[name]) if name in inputs else program
        examined = None if service.engine else examine(program, settings.weights)
        problem = examined.problem() if examined else None
        is_tuned = not (problem or settings.execute_module or service.engine)
        if examined and is_tuned:
            _start_tuned(service, examined, settings, peers)
        program, axis = _with_weights(examined) if examined else program, int(axes[name]) if name in axes else None
        models, refused = make_models(
            program, Residence(device), axis, settings.options, service.metrics, is_spare=is_tuned
        )
        if not models and not is_tuned:
            other_way = f". On the tuned path: {problem}" if examined and examined.report.verdict == "match" else ""
            raise InputError(f"{program.path}: {next(iter(refused.values()))}{other_way * bool(problem)}")
        service.models |= models
        service.refused |= refused
        if examined and settings.execute_module:
            problem = _start_executing(service, examined, settings)
        if examined and (service.engine or not service.module):
            service.module = examined.summary()
        reasons += [f"{problem.rstrip('.')}."] if problem else []
    _check_outcome(service, settings, " ".join(reasons))
    service.is_loaded = True


def _check_outcome(service: Service, settings: Settings, reasons: str) -> None:
    options = settings.options
    tunes = options.quant or options.dtype or options.tensor_parallel > 1
    if tunes and (settings.execute_module or not service.engine):
        raise InputError(f"--quant, --dtype and --tensor-parallel are for a Llama on the tuned path. {reasons}".strip())
    if not service.engine and settings.execute_module:
        raise InputError(reasons)
    if not service.engine:
        service.no_engine = f"{reasons} With --execute-module, a module generates by itself."


def _open_programs(sources: Sequence[str]) -> dict[str, Program]:
    programs: dict[str, Program] = {}
    for program in (open_program(local_path(source)) for source in sources):
        if programs.setdefault(program.name, program) is not program:
            raise InputError(f"{programs[program.name].path} and {program.path} would both be served as {program.name}")
    return programs


def _by_model(
    option: str, values: Sequence[str], names: Collection[str], is_valid: Callable[[str], bool]
) -> dict[str, str]:
    """A value without a model's name is for all of them."""
    given: dict[str | None, str] = {}
    for whole in values:
        name, _, rest = whole.partition("=")
        key, value = (name, rest) if name in names and rest else (None, whole)
        if not is_valid(value):
            raise InputError(f"{option} cannot take {whole}; before an = it takes one of {', '.join(names)}")
        if given.setdefault(key, value) != value:
            raise InputError(f"{option} is given twice for {key or 'every model'}")
    return {name: chosen for name in names if (chosen := given.get(name, given.get(None)))}


def _with_inputs(program: Program, file: str) -> Program:
    arrays = read_inputs(local_path(file))
    with about(file):
        functions = with_fixed_inputs(list(program.functions.values()), arrays)
    return replace(program, functions={each.name: each for each in functions})


def _with_weights(examined: Examined) -> Program:
    program, report, weights = examined.program, examined.report, examined.weights
    if not weights or report.verdict != "match":
        return program
    entry = with_checkpoint(program.function(), report, weights)
    return replace(program, functions={**program.functions, entry.name: entry})


def _start_tuned(service: Service, source: str | Examined, settings: Settings, peers: Peers) -> None:
    checkpoint = open_source(source, settings.weights, settings.tokenizer)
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
