"""Runs a decoder's steps on its devices: one compiled program for each of a few padded shapes."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Lowered
from rich.filesize import decimal

from hlo.ir.workarounds import safe_options
from hloserve.model import device_sampling, machine
from hloserve.model.device_sampling import Draw, Mode
from hloserve.model.devices import device_name, own_devices
from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import CpuKernels
from hloserve.model.paging import cache_name
from hloserve.model.sharding import join, replicated
from hloserve.model.step import Parameters
from hloserve.model.weights.adapters import Adapter, pack_adapters
from hloserve.model.weights.packed import Matrix
from hloserve.model.weights.placement import place_table
from server.engine.plan import Plan
from server.engine.runners.dispatch import ArgumentDispatch, CommandBufferDispatch, Dispatch
from server.engine.runners.peers import Peers
from server.engine.runners.program_cache import ProgramCache
from server.engine.runners.runner import Facts, Launched, Runner
from server.engine.runners.step import StepProgram
from server.engine.scheduling import scheduler
from server.engine.scheduling.scheduler import Chunk
from server.engine.scheduling.states import States
from server.engine.scheduling.windows import Window


class _Chooser(NamedTuple):
    """A program that chooses tokens on the device, from logits of some number of rows."""

    rows: int
    layout: device_sampling.Layout


class _Steps(NamedTuple):
    """All of a runner that depends on its adapters."""

    plan: Plan
    parameters: Parameters
    programs: list[StepProgram]
    compiled: list[Compiled]


class DecoderRunner:
    """Runs a decoder. `shards` has the weights of each device of this process; ids from `choices` on are never chosen.

    It can run once `load_programs` has succeeded, or after `compile`. Each run of a program is a message of int32,
    the program's index and then its description, so that other processes can be sent the same.
    """

    def __init__(self, plan: Plan, shards: Sequence[Mapping[str, Matrix]], peers: Peers, choices: int) -> None:
        self.plan, self.limits, self.chooses_tokens = plan, plan.limits, plan.kernels.is_accelerated
        self._peers, devices = peers, peers.devices
        self.facts = _facts(plan, devices)
        self._replicated = replicated(devices)
        self.draft: Runner | None = None
        self.parameters = _parameters(plan, shards, devices)
        self._dispatch: Dispatch = ArgumentDispatch(plan, self.parameters, devices)
        if isinstance(plan.kernels, CpuKernels) and len(devices) == 1:
            self._dispatch = CommandBufferDispatch(plan, self.parameters, devices[0])
        self._logits: jax.Array  # Of the last step.
        self._choices: tuple[jax.Array, jax.Array] | None = None  # The ids and log-probabilities chosen from them.
        self._chosen: jax.Array | np.ndarray | None = None  # The ids, which the next step may take as its tokens.
        self._reset()
        self.programs = [StepProgram(plan, shape, devices) for shape in plan.kernels.step_shapes(self.limits)]
        self._choosers = [
            _Chooser(rows, device_sampling.Layout(mode, choices, plan.max_context))
            for rows in sorted({each.logit_rows for each in self.programs if self.chooses_tokens})
            for mode in Mode
        ]
        # Processes tune and compile together, so one of them alone cannot skip that.
        self._program_cache = _program_cache(plan, devices, choices) if peers.count == 1 else None
        self._newest: _Steps | None = None  # Set once the adapters have been changed.

    def load_programs(self) -> bool:
        """Takes the programs that an earlier start saved, if there are any."""
        if compiled := self._program_cache and self._program_cache.read():
            self._use(compiled)
        return bool(compiled)

    def save_programs(self) -> None:
        if self._program_cache:
            self._program_cache.write(self._compiled)

    def compile(self) -> None:
        """Compiles the programs in parallel, each while the next is being traced."""
        lowered = itertools.chain(map(self._dispatch.lower, self.programs), map(self._lower_chooser, self._choosers))
        # An accelerator would otherwise multiply float32 in fewer bits.
        precision = "highest" if self.plan.cache_dtype == np.float32 else None
        options = {**safe_options(self._peers.devices[0]), **self.plan.kernels.compiler_options}
        with ThreadPoolExecutor(machine.usable_threads()) as pool, jax.default_matmul_precision(precision):
            self._use(list(pool.map(lambda each: each.compile(options), lowered)))

    def _lower_chooser(self, chooser: _Chooser) -> Lowered:
        logits = jax.ShapeDtypeStruct((chooser.rows, self.limits.vocabulary), np.float32, sharding=self._replicated)
        descriptions = jax.ShapeDtypeStruct((chooser.rows, chooser.layout.width), np.int32, sharding=self._replicated)
        choose = partial(device_sampling.choose, chooser.layout, self.limits.step_logits)
        return jax.jit(choose, out_shardings=self._replicated).lower(logits, descriptions)

    def _use(self, compiled: list[Compiled]) -> None:
        self._compiled = compiled
        self._steps = [self._dispatch.caller(each) for each in compiled[: len(self.programs)]]

    def change_adapters(self, adapters: Sequence[Adapter]) -> None:
        """Prepares steps with other adapters, for the next launch to take up. The KV cache stays.

        One thread at a time may call this beside the engine's, and only if there are no other processes.
        """
        old = self._newest or _Steps(self.plan, self.parameters, self.programs, self._compiled)
        plan, devices = replace(old.plan, adapters=adapters), self._peers.devices
        if plan.spare_bytes < 0:
            raise InputError(f"the adapters would take {decimal(-plan.spare_bytes)} more memory than there is to spare")
        parameters = old.parameters._replace(adapter_table=_adapter_table(plan, devices))
        steps = _Steps(
            plan, parameters, [StepProgram(plan, each.shape, devices) for each in old.programs], old.compiled
        )
        if plan.adapter_layout != old.plan.adapter_layout:
            twin = copy.copy(self)
            twin._take_up(steps)
            twin.compile()
            steps = steps._replace(compiled=twin._compiled)
        self._newest = steps

    def _take_up(self, steps: _Steps) -> None:
        self.plan, self.parameters, self.programs, self._compiled = steps
        self._dispatch = self._dispatch.with_parameters(steps.parameters)

    def warm_up(self) -> None:
        """Tries the weights on one token. An accelerator runs every program once, which loads its code."""
        chunk = Chunk(scheduler.Sequence([0], pages=[0], window=Window(pages=[0]), states=States({1: 0})), 0, [0], 1)
        for index in range(len(self.programs) if self.chooses_tokens else 1):
            self.execute(self._step_message(index, [chunk]))
            if not np.isfinite(np.asarray(self._logits)[0]).all():
                raise InputError(
                    "the model's logits are not finite; its weights hold NaN, or are too large for their type"
                )
            for mode in Mode if self.chooses_tokens else ():
                self.execute(self._chooser_message(mode, {}))

    def recover(self) -> None:
        if self._peers.count > 1:
            raise RuntimeError("the processes may no longer be in step")
        self._reset()

    def launch(self, chunks: Sequence[Chunk]) -> Launched:
        if (newest := self._newest) and newest.plan is not self.plan:
            self._take_up(newest)
            self._use(newest.compiled)
        tokens = sum(len(each.tokens) for each in chunks)
        index = next(index for index, each in enumerate(self.programs) if each.shape.tokens >= tokens)
        self._run_everywhere(self._step_message(index, chunks))
        return Launched(chunks, self._logits)

    def choose(self, step: Launched, draws: Mapping[int, Draw]) -> None:
        mode = max((draw.mode for draw in draws.values()), default=Mode.GREEDY)
        self._run_everywhere(self._chooser_message(mode, draws))
        step.device_choices = self._choices

    def execute(self, message: np.ndarray) -> None:
        """Runs a program. Every process does this with the same messages. On an accelerator it does not wait."""
        index, description = message[0], message[1:]
        if index < len(self.programs):
            self._logits = self._steps[index](self._chosen, description)
            return
        self._choices = choices = self._compiled[index](self._logits, description.reshape(len(self._logits), -1))
        self._chosen = choices[0]
        for each in choices:  # Now, or the copy would queue behind the next step.
            each.copy_to_host_async()

    def _run_everywhere(self, message: np.ndarray) -> None:
        self._peers.send(message)
        self.execute(message)

    def _step_message(self, index: int, chunks: Sequence[Chunk]) -> np.ndarray:
        message = np.zeros(1 + self.programs[index].length, np.int32)
        message[0] = index
        self.programs[index].describe(chunks, message[1:])
        return message

    def _chooser_message(self, mode: Mode, draws: Mapping[int, Draw]) -> np.ndarray:
        index, (rows, layout) = next(
            (index, each)
            for index, each in enumerate(self._choosers, len(self.programs))
            if each.rows == len(self._logits) and each.layout.mode == mode
        )
        message = np.zeros(1 + rows * layout.width, np.int32)
        message[0] = index
        descriptions = message[1:].reshape(rows, layout.width)
        for row, draw in draws.items():
            layout.write(draw, descriptions[row])
        return message

    def _reset(self) -> None:
        if self.chooses_tokens:
            self._chosen = np.zeros(self.limits.step_logits, np.int32)
        self._dispatch.make_caches()


def _program_cache(plan: Plan, devices: Sequence[jax.Device], choices: int) -> ProgramCache:
    formats = {name: format.name for name, format in plan.formats.items()}
    sizes = plan.limits, plan.cache_dtype, choices, plan.adapter_layout
    return ProgramCache(devices, plan.kernels, plan.shard, formats, sizes)


def _parameters(plan: Plan, shards: Sequence[Mapping[str, Matrix]], devices: Sequence[jax.Device]) -> Parameters:
    tables = plan.shard.tables(plan.max_context)

    def part(weights: Mapping[str, Matrix], device: jax.Device) -> Parameters:
        return Parameters(plan.shard.prepare(weights), jax.device_put(tables, device), None)

    joined = jax.tree.map(partial(join, devices), *map(part, shards, own_devices(devices)))
    return joined._replace(adapter_table=_adapter_table(plan, devices))


def _adapter_table(plan: Plan, devices: Sequence[jax.Device]) -> jax.Array | None:
    def part(device: jax.Device) -> jax.Array:
        return place_table(
            pack_adapters(plan.adapters, plan.spec.weights, devices.index(device), plan.adapter_dtype), device
        )

    return join(devices, *map(part, own_devices(devices))) if plan.adapters else None


def _facts(plan: Plan, devices: Sequence[jax.Device]) -> Facts:
    device = device_name(devices[0])
    memory = f"{decimal(plan.weight_bytes.total())} of weights and a cache of {decimal(plan.cache_bytes)}"
    if len(devices) > 1:
        device, memory = f"{len(devices)} x {device}", f"{memory} on each"
    return Facts(device, plan.kernels.name, plan.main_format, memory, cache_name(plan.cache_dtype))
