"""What the operator named: checkpoints, and modules with the options that are meant for each."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from hlo.export.cached import open_as_program
from hlo.formats.npz import read_inputs
from hlo.formats.program import Program
from hlo.run.model import with_fixed_inputs
from hloserve.checkpoints.files import local_path
from hloserve.model.errors import InputError, about
from server.launch.settings import Settings


class Sources(NamedTuple):
    checkpoints: list[str]
    programs: list[Program]
    batch_axes: dict[str, int]  # By the program's name.


def open_sources(settings: Settings) -> Sources:
    opened = [(source, open_as_program(source, settings.options.revision)) for source in settings.sources]
    checkpoints = [source for source, program in opened if not program]
    programs = _by_name([program for _, program in opened if program])
    if not programs and (settings.batch_axes or settings.inputs or settings.weights):
        raise InputError("--batch-axis, --inputs and --weights go with a module, and no SOURCE is one")
    axes = _by_model("--batch-axis", settings.batch_axes, programs, str.isdecimal)
    inputs = _by_model("--inputs", settings.inputs, programs, lambda file: "=" not in file or local_path(file).exists())
    return Sources(
        checkpoints,
        [_with_inputs(program, inputs[name]) if name in inputs else program for name, program in programs.items()],
        {name: int(axis) for name, axis in axes.items()},
    )


def _by_name(opened: Sequence[Program]) -> dict[str, Program]:
    programs: dict[str, Program] = {}
    for program in opened:
        if (first := programs.setdefault(program.name, program)) is not program:
            raise InputError(f"{first.source} and {program.source} would both be served as {program.name}")
    return programs


def _by_model(
    option: str, values: Sequence[str], names: Collection[str], is_valid: Callable[[str], bool]
) -> dict[str, str]:
    """An option's value for each model. One that is given without a name is for all of them."""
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
