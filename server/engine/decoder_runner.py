"""Runs a decoder's steps on its devices: one compiled program for each of a few padded shapes."""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from jax.stages import Compiled
from rich.filesize import decimal

from model import device_sampling, machine
from model.devices import device_name, own_devices
from model.errors import InputError
from model.kernels.cpu import CpuKernels
from model.paging import pages_for
from model.sharding import join
from model.weights.adapters import pack_adapters
from model.weights.packed import Matrix
from model.weights.placement import place_table
from server.engine import scheduler
from server.engine.dispatch import ArgumentDispatch, CommandBufferDispatch, Dispatch
from server.engine.peers import Peers
from server.engine.plan import Plan
from server.engine.program_cache import ProgramCache
from server.engine.runner import Facts, Launched
from server.engine.scheduler import Chunk
from server.engine.step import Parameters, StepProgram, rope_tables, with_norm_offset
from server.engine.windows import Window

_HEADER = 2  # A message's first numbers: its program, and whether any row is sampled.


class DecoderRunner:
    """`shards` has the weights of each device of this process. Only the first `choices` ids are ever chosen.

    It can run once `load_programs` has succeeded, or after `compile`.
    """

    def __init__(self, plan: Plan, shards: Sequence[Mapping[str, Matrix]], peers: Peers, choices: int) -> None:
        self.plan, self.limits, self.chooses_tokens = plan, plan.limits, plan.kernels.is_accelerated
        self._peers, self._choices, devices = peers, choices, peers.devices
        self.facts = _facts(plan, devices)
        self.parameters = _parameters(plan, shards, devices)
        self._dispatch: Dispatch = ArgumentDispatch(self.parameters)
        if isinstance(plan.kernels, CpuKernels) and len(devices) == 1:
            self._dispatch = CommandBufferDispatch(self.parameters, devices[0])
        self._draws = (self.limits.step_logits * self.chooses_tokens, device_sampling.FIELDS)
        self._chosen: jax.Array | np.ndarray | None
        self._reset()
        self.programs = [StepProgram(plan, shape, devices) for shape in plan.kernels.step_shapes(self.limits)]
        # Processes tune and compile together, so one of them alone cannot skip that.
        self._program_cache = ProgramCache(plan, devices, choices) if peers.count == 1 else None

    def load_programs(self) -> bool:
        """Takes the programs that an earlier start saved, if there are any."""
        if compiled := self._program_cache and self._program_cache.read():
            self._use(compiled)
        return bool(compiled)

    def save_programs(self) -> None:
        if self._program_cache:
            self._program_cache.write(self._compiled)

    def compile(self) -> None:
        """Programs compile in parallel, while the next is being traced."""
        lowered = map(self._dispatch.lower, self.programs)
        # An accelerator would otherwise multiply float32 in fewer bits.
        precision = "highest" if self.plan.cache_dtype == np.float32 else None
        options = dict(self.plan.kernels.compiler_options)
        with ThreadPoolExecutor(machine.usable_threads()) as pool, jax.default_matmul_precision(precision):
            self._use(list(pool.map(lambda each: each.compile(options), lowered)))

    def _use(self, compiled: list[Compiled]) -> None:
        self._compiled = compiled
        self._steps = [self._dispatch.caller(each) for each in compiled]

    def warm_up(self) -> None:
        """Tries the weights on one token. An accelerator runs every program once, and compiles its choosing."""
        chunk = Chunk(scheduler.Sequence([0], pages=[0], window=Window(pages=[0])), 0, [0], 1)
        runs = itertools.product(range(len(self.programs)), (0, 1)) if self.chooses_tokens else [(0, 0)]
        for index, samples in runs:
            logits, _ = self.execute(self._message(index, [chunk], samples))
            if not np.isfinite(np.asarray(logits)[0]).all():
                raise InputError(
                    "the model's logits are not finite; its weights hold NaN, or are too large for their type"
                )

    def recover(self) -> None:
        if self._peers.count > 1:
            raise RuntimeError("the processes may no longer be in step")
        self._reset()

    def launch(self, chunks: Sequence[Chunk]) -> Launched:
        tokens, pages = sum(len(each.tokens) for each in chunks), max(pages_for(each.end) for each in chunks)
        index, program = next(
            (index, each)
            for index, each in enumerate(self.programs)
            if each.shape.tokens >= tokens
            and each.shape.sequences >= len(chunks)
            and each.shape.pages >= pages
            and (tokens == len(chunks) or not each.shape.is_decode)
        )
        message = self._message(index, chunks, samples=0)
        draws, row = message[_HEADER + program.length :].reshape(self._draws), 0
        for chunk in chunks:
            row += chunk.logits
            if chunk.logits and (sampling := chunk.sequence.sampling) and sampling.temperature:
                draws[row - 1], message[1] = device_sampling.describe_draw(sampling, chunk.end), 1
        self._peers.send(message)
        return Launched(chunks, *self.execute(message))

    def execute(self, message: np.ndarray) -> tuple[jax.Array, tuple[jax.Array, jax.Array] | None]:
        """Every process does this with the same messages. On an accelerator it does not wait."""
        end = _HEADER + self.programs[message[0]].length
        logits = self._steps[message[0]](self._chosen, message[_HEADER:end])
        if not self.chooses_tokens:
            return logits, None
        draws = message[end:].reshape(self._draws)
        choices = device_sampling.choose(logits, draws, choices=self._choices, samples=bool(message[1]))
        self._chosen = choices[0]
        for each in choices:  # Now, or the copy would queue behind the next step.
            each.copy_to_host_async()
        return logits, choices

    def _message(self, index: int, chunks: Sequence[Chunk], samples: int) -> np.ndarray:
        message = np.zeros(_HEADER + self.programs[index].length + self._draws[0] * self._draws[1], np.int32)
        message[:_HEADER] = index, samples
        self.programs[index].describe(chunks, message[_HEADER:][: self.programs[index].length])
        return message

    def _reset(self) -> None:
        """Makes empty caches. A processor gives them memory only as their pages are first written."""
        plan, devices = self.plan, self._peers.devices

        def part(pages: int, device: jax.Device) -> jax.Array:
            with jax.default_device(device):
                return jax.device_put(plan.kernels.empty_cache(plan.shard, pages, plan.cache_dtype), device)

        self._chosen = np.zeros(self._draws[0], np.int32) if self.chooses_tokens else None
        self._dispatch.set_caches([])  # The old ones go first, since two sets might not fit.
        self._dispatch.set_caches(
            [join(devices, *(part(pages, device) for device in own_devices(devices))) for pages in plan.layer_pages]
        )


def _parameters(plan: Plan, shards: Sequence[Mapping[str, Matrix]], devices: Sequence[jax.Device]) -> Parameters:
    tables = rope_tables(plan)

    def part(weights: Mapping[str, Matrix], device: jax.Device) -> Parameters:
        adapter_table = None
        if plan.adapters:
            packed = pack_adapters(plan.adapters, plan.shard, devices.index(device), plan.adapter_dtype)
            adapter_table = place_table(packed, device)
        return Parameters(
            with_norm_offset(weights, plan.spec.norm_offset), jax.device_put(tables, device), adapter_table
        )

    return jax.tree.map(partial(join, devices), *map(part, shards, own_devices(devices)))


def _facts(plan: Plan, devices: Sequence[jax.Device]) -> Facts:
    device = device_name(devices[0])
    memory = f"{decimal(plan.weight_bytes.total())} of weights and a cache of {decimal(plan.cache_bytes)}"
    if len(devices) > 1:
        device, memory = f"{len(devices)} x {device}", f"{memory} on each"
    return Facts(device=device, kernels=plan.kernels.name, dtype=plan.main_format, memory=memory)
