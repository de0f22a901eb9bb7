import statistics
import time
from pathlib import Path
from typing import Annotated

import typer

from hlo.command import DeviceOption, ModuleArgument, refuse_overwriting


def run(
    file: ModuleArgument,
    inputs: Annotated[Path | None, typer.Option(metavar="IN.npz", help="Arrays named input_0, input_1, ...")] = None,
    output: Annotated[Path | None, typer.Option(metavar="OUT.npz", help="For output_0, output_1, ...")] = None,
    random: Annotated[bool, typer.Option("--random-inputs", help="Make up the inputs that are not given.")] = False,
    function: Annotated[str | None, typer.Option(metavar="NAME", help="Run this one of several functions.")] = None,
    repeat: Annotated[int, typer.Option(min=0, help="Further runs to time.")] = 0,
    device: DeviceOption = None,
) -> None:
    """Run a module. Exits with 1 if one of its own checks fails by more than rounding."""
    from hlo.formats.inputs import match_inputs, require_inputs
    from hlo.formats.sources import open_program
    from hlo.ir.tensors import TensorType
    from hlo.run.arrays import random_inputs, read_inputs, write_arrays
    from hlo.run.executable import Executable
    from hlo.run.model import Model, entry_functions
    from hlo.run.weight_store import WeightStore
    from model.devices import device_name, find_devices
    from model.errors import InputError, about

    refuse_overwriting(output, file, inputs)
    functions, store = entry_functions(open_program(file), function), WeightStore(find_devices(device)[0])
    model = Model([Executable(each, store) for each in functions])
    with about(file):
        for executable in model.executables:
            executable.check()
    arrays = match_inputs(model.inputs, read_inputs(inputs) if inputs else {}, model.unused)
    with about(file):
        required = model.required()
        if random:
            open_slots = [slot for slot in required if slot.name not in arrays]
            arrays |= random_inputs({slot.name: functions[0].example()[slot.name] for slot in open_slots})
        try:
            require_inputs(required, arrays)
        except InputError as error:
            raise InputError(f"{error}; use --inputs IN.npz or --random-inputs") from error
        try:
            result, seconds = model(arrays), []
        except InputError as error:
            is_guessed = random and not all(slot.type.is_static for slot in open_slots)
            raise InputError(f"{error}{'; dynamic sizes were made up, so pass --inputs' * is_guessed}") from error
    for _ in range(max(repeat, random)):
        start = time.perf_counter()
        model(arrays)
        seconds.append(time.perf_counter() - start)

    outputs = {slot.name if slot.is_state else slot.place: result.outputs[slot.name] for slot in model.outputs}
    if output:
        write_arrays(output, outputs)
    for (key, array), slot in zip(outputs.items(), model.outputs, strict=True):
        typer.echo(f"{key}: {TensorType(array.shape, array.dtype)}" + f" ({slot.name})" * (slot.name != key))
    if seconds:
        typer.echo(f"{1000 * statistics.median(seconds):.3f} ms a run on {device_name(store.device)}")
    if result.checks:
        typer.echo(f"{result.checks - len(result.misses)} of the module's {result.checks} checks passed")
    for miss in result.misses:
        typer.echo(miss, err=True)
    raise typer.Exit(0 if all(miss.is_rounding for miss in result.misses) else 1)
