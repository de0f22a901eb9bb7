"""Turns a program into the models that are served under its name."""

from hlo.compile.options import Tuning
from hlo.compile.weight_store import WeightStore
from hlo.formats.program import Program
from hlo.run.buckets import program_layout
from hlo.run.executable import Executable
from hlo.run.model import Model, entry_functions
from hloserve.model.errors import InputError, about
from server.engine.options import Options
from server.engine.scheduling.timeshare import Timeshare
from server.modules.served import ModuleMetrics, ServedModel


def make_models(
    program: Program,
    store: WeightStore,
    axis: int | None,
    options: Options,
    metrics: ModuleMetrics,
    share: Timeshare,
    *,
    is_fallback: bool,
    has_run: bool = False,
    tuning: Tuning | None = None,
) -> tuple[dict[str, ServedModel], dict[str, str]]:
    """The program's models by name, and for those that cannot run, the reason.

    `is_fallback` says that the engine serves the same weights. The module is then loaded only when it is first called.
    `has_run` says that it is known to run here.
    """
    has_entry = program.find_entry() or program_layout(program)
    groups = {program.name: entry_functions(program)} if has_entry else {}
    if len(program.functions) > 1:
        groups |= {f"{program.name}.{name}": [function] for name, function in program.functions.items()}
    executables = {name: Executable(function, store, tuning) for name, function in program.functions.items()}
    models, refused = {}, {}
    for name, functions in groups.items():
        model, is_entry = Model([executables[each.name] for each in functions]), name == program.name
        try:
            if is_entry and not is_fallback:
                model.warm_up()
            elif not (is_entry and has_run) and not (is_fallback and functions[0].own_dump):  # It may take seconds.
                model.executables[0].check()
        except InputError as error:
            refused[name] = str(error)
            continue
        with about(name):
            models[name] = ServedModel(
                name, model, axis if is_entry or not has_entry else None, options, metrics, share
            )
    if models:
        store.keep(
            weight for each in executables.values() if not each.is_fully_compiled for weight in each.function.weights
        )
    return models, refused
