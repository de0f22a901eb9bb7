"""From a model to a compiled runner: choose the kernels, plan the memory, load, check."""

import gc
import logging
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import cast, get_args

import jax

from hlo.ir.xla import first_line
from hloserve.checkpoints.checkpoint import Checkpoint, LanguageModel, read_tensors
from hloserve.checkpoints.sources import open_adapter
from hloserve.model import machine
from hloserve.model.devices import device_memory, own_devices, platform_of
from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.gpu import GpuKernels
from hloserve.model.kernels.interface import KernelLimitError, KernelName, Kernels
from hloserve.model.kernels.numa import spread_over_nodes
from hloserve.model.kernels.tpu import TpuKernels
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.weights.placement import place_weights
from server.engine.options import Options
from server.engine.plan import Plan, make_plan
from server.engine.runners.decoder_runner import DecoderRunner
from server.engine.runners.peers import Peers
from server.engine.speculation.draft_source import open_draft, vocabulary_size
from server.engine.startup.mapped_weights import Weights, map_weights

logger = logging.getLogger("hloserve")


def kernels_for(device: jax.Device, options: Options) -> Kernels:
    capability = int(device.compute_capability.replace(".", "")) if platform_of(device) == "cuda" else 0
    return choose_kernels(platform_of(device), options, capability)


def choose_kernels(platform: str, options: Options, capability: int = 0) -> Kernels:
    """Only to compile for a GPU do they need its compute `capability`, such as 90."""
    if platform == "tpu":
        return TpuKernels()
    if platform == "cuda" and options.dtype != "float32":  # Whose blocks would not fit in a GPU's shared memory.
        return GpuKernels(capability=capability)
    if platform == "cpu" and instruction_sets():
        return CpuKernels(instruction_sets()[0], options.threads or machine.usable_threads())
    return XlaKernels(is_accelerated=platform != "cpu")


def free_memory(peers: Peers) -> int:
    """The free memory of the device that has least. The devices of a processor share its memory."""
    own = own_devices(peers.devices)
    sharers = len(own) if own[0].platform == "cpu" else 1
    return min(peers.gather(min(map(device_memory, own)) // sharers))


def start_runner(
    source: LanguageModel, options: Options, peers: Peers, memory: int | None = None, draft: Checkpoint | None = None
) -> DecoderRunner:
    """Loads and compiles a model.

    `memory` is its share of each device's, if it has to share. `draft` is `options.draft`, if that is open already.
    """
    kernels = kernels_for(peers.devices[0], options)
    memory = free_memory(peers) if memory is None else memory
    if not kernels.is_accelerated and not kernels.packs_floats:
        logger.warning(
            "The CPU kernels were not built, so this runs on plain XLA: several times slower, and with weights "
            "widened to float32 where they fit. To build them, install a C++ compiler and reinstall hloserve."
        )
    adapters = []
    for name, place in options.lora.items():
        if not isinstance(source, Checkpoint):
            raise InputError(f"{source.name} is of no listed family, so an adapter cannot name its matrices")
        adapters.append(open_adapter(name, place, source))
    if options.draft and not draft:
        draft = open_draft(options.draft, source)
    choices = vocabulary_size(source)

    def plan_for(kernels: Kernels) -> Plan:
        return make_plan(source, options, memory, kernels, adapters, draft)

    runner = _start_checked(source, plan_for, kernels, options, peers, choices)
    if draft:  # It is small, so it runs whole on the first device.
        runner.draft = _start_checked(
            draft,
            lambda kernels: cast(Plan, plan_for(kernels).draft),
            runner.plan.kernels,
            options,
            Peers(peers.devices[:1]),
            min(choices, vocabulary_size(draft)),
        )
        runner.facts = runner.facts._replace(draft=draft.name)
    return runner


def _start_checked(
    source: LanguageModel,
    plan_for: Callable[[Kernels], Plan],
    kernels: Kernels,
    options: Options,
    peers: Peers,
    choices: int,
) -> DecoderRunner:
    """A runner on these kernels. If they fail, it is on those that they fall back to, and at last on plain XLA."""
    shards: list[Weights] = []
    while True:
        plan = plan_for(kernels)
        _check_plan(plan, peers)
        shards = shards or _load_weights(source, plan, options, peers)
        runner = DecoderRunner(plan, shards, peers, choices)
        if not (problems := _prepare_programs(runner, peers)):
            runner.warm_up()
            return runner
        fallback = kernels.fallback(problems.keys())
        if not fallback:
            fallback, shards = XlaKernels(is_accelerated=kernels.is_accelerated), []
        reasons = "; ".join(f"the kernel for {kernel} {problem}" for kernel, problem in problems.items())
        logger.warning("The %s cannot be used: %s. Falling back to %s.", kernels.name, reasons, fallback.name)
        kernels = fallback
        del runner
        gc.collect()  # A failure's traceback holds the runner, and the device has no room for two.


def _check_plan(plan: Plan, peers: Peers) -> None:
    if plan.shortfall:
        raise InputError(plan.shortfall)
    checksum = zlib.crc32(repr((plan.shard, plan.formats, plan.limits, plan.cache_dtype)).encode())
    if len(set(peers.gather(checksum))) > 1:
        raise InputError("the processes were not given the same model and options")


def _prepare_programs(runner: DecoderRunner, peers: Peers) -> dict[KernelName, str]:
    """Loads or compiles the runner's programs. Returns what is wrong with each tuned kernel that fails."""
    if runner.load_programs():  # They are saved only once the same kernels have passed the check on this device.
        return {}
    problems: dict[KernelName, str] = {}
    if type(runner.plan.kernels) is XlaKernels:
        runner.compile()
    else:
        problems = _compile_and_check(runner, own_devices(peers.devices)[0])
        for kernel in get_args(KernelName):
            if any(peers.gather(kernel in problems)):
                problems.setdefault(kernel, "fails in another process")
    if not problems:
        runner.save_programs()
    return problems


def _compile_and_check(runner: DecoderRunner, device: jax.Device) -> dict[KernelName, str]:
    from hloserve.model.kernels.selfcheck import check_kernels  # A start from cached programs does without it.

    plan = runner.plan
    refusals: dict[KernelName, str] = {}
    with ThreadPoolExecutor(1) as pool:  # Both are mostly compiling, which leaves a core free.
        layers = plan.spec.attentions, plan.spec.weights
        checks = pool.submit(check_kernels, plan.kernels, *layers, plan.formats, plan.cache_dtype, device)
        try:
            runner.compile()
        except KernelLimitError as error:
            refusals = {error.kernel: f"cannot take these sizes ({error})"}
        except Exception as error:  # A device that the kernels have not met may refuse them in any way.
            if machine.out_of_memory(error):
                raise
            reason = first_line(error) or type(error).__name__
            refusals = dict.fromkeys(get_args(KernelName), f"may be why a step does not compile ({reason})")
    problems = {check.kernel: check.problem for check in checks.result() if not check.passed}
    return problems or refusals


def _load_weights(source: LanguageModel, plan: Plan, options: Options, peers: Peers) -> list[Weights]:
    """The weights of each device of this process."""
    kernels, threads = plan.kernels, options.threads or machine.usable_threads()
    is_mappable = isinstance(kernels, CpuKernels) and len(peers.devices) == 1
    if is_mappable and (mapped := map_weights(source, plan.formats, peers.devices[0], threads)):
        shards = [mapped]
    else:
        shards = place_weights(
            read_tensors(source.tensors),
            plan.spec.weights,
            plan.formats,
            peers.devices,
            pack_floats=kernels.packs_floats,
            threads=threads,
            tile=kernels.tiles_weights,
        )
    if is_mappable:
        spread_over_nodes(shards[0].values(), threads)
    return shards
