"""From a checkpoint to a compiled runner: choose the kernels, plan the memory, load, check."""

import gc
import logging
import zlib
from concurrent.futures import ThreadPoolExecutor

from checkpoints.checkpoint import Checkpoint
from checkpoints.sources import open_adapter
from hlo.ir.xla import first_line
from model import machine
from model.devices import device_memory, own_devices, platform_of
from model.errors import InputError
from model.kernels.cpu import CpuKernels, instruction_sets
from model.kernels.gpu import GpuKernels
from model.kernels.interface import Kernels
from model.kernels.selfcheck import check_kernels
from model.kernels.tpu import TpuKernels
from model.kernels.xla import XlaKernels
from model.weights.placement import place_weights
from server.engine.decoder_runner import DecoderRunner
from server.engine.mapped_weights import Weights, map_weights
from server.engine.options import Options
from server.engine.peers import Peers
from server.engine.plan import Plan, make_plan

logger = logging.getLogger("hloserve")


def choose_kernels(platform: str, options: Options) -> Kernels:
    if platform == "tpu":
        return TpuKernels()
    if platform == "cuda" and options.dtype != "float32":  # Whose blocks would not fit in a GPU's shared memory.
        return GpuKernels()
    if platform == "cpu" and instruction_sets():
        return CpuKernels(instruction_sets()[0], options.threads or machine.usable_threads())
    return XlaKernels(is_accelerated=platform != "cpu")


def free_memory(peers: Peers) -> int:
    """Of the device that has least. The devices of a processor share its memory."""
    own = own_devices(peers.devices)
    sharers = len(own) if own[0].platform == "cpu" else 1
    return min(peers.gather(min(map(device_memory, own)) // sharers))


def start_runner(checkpoint: Checkpoint, options: Options, peers: Peers, memory: int | None = None) -> DecoderRunner:
    """`memory` is the model's share of each device's, if it has to share."""
    kernels = choose_kernels(platform_of(peers.devices[0]), options)
    memory = free_memory(peers) if memory is None else memory
    if not kernels.is_accelerated and not kernels.packs_floats:
        logger.warning(
            "The CPU kernels were not built, so this runs on plain XLA: several times slower, and with weights "
            "widened to float32 where they fit. To build them, install a C++ compiler and reinstall hloserve."
        )
    adapters = [open_adapter(name, source, checkpoint) for name, source in options.lora.items()]
    runner = _start(checkpoint, make_plan(checkpoint, options, memory, kernels, adapters), options, peers)
    if not runner:
        gc.collect()  # A failure's traceback holds the first runner, and the device has no room for two.
        plain = XlaKernels(is_accelerated=kernels.is_accelerated)
        runner = _start(checkpoint, make_plan(checkpoint, options, memory, plain, adapters), options, peers)
    assert runner
    runner.warm_up()
    return runner


def _start(checkpoint: Checkpoint, plan: Plan, options: Options, peers: Peers) -> DecoderRunner | None:
    """None if tuned kernels fail on any process."""
    if plan.shortfall:
        raise InputError(plan.shortfall)
    if len(set(peers.gather(zlib.crc32(repr((plan.spec, plan.formats, plan.limits)).encode())))) > 1:
        raise InputError("the processes were not given the same model and options")
    kernels, shards = plan.kernels, _load_weights(checkpoint, plan, options, peers)
    runner = DecoderRunner(plan, shards, peers, choices=checkpoint.tokenizer.size or plan.spec.vocab_size)
    if runner.load_programs():  # They are saved only once the same kernels have passed the check on this device.
        return runner
    if type(kernels) is XlaKernels:
        runner.compile()
        runner.save_programs()
        return runner
    try:
        with ThreadPoolExecutor(1) as pool:  # Both are mostly compiling, which leaves a core free.
            device = own_devices(peers.devices)[0]
            check = pool.submit(check_kernels, kernels, plan.shard, plan.formats, plan.cache_dtype, device)
            runner.compile()
        problem = None if all(each.passed for each in check.result()) else "disagree with plain XLA on this device"
    except Exception as error:  # A device that they have not met may refuse them in any way.
        problem = f"fail on this device ({first_line(error) or type(error).__name__})"
    if not any(peers.gather(bool(problem))):
        runner.save_programs()
        return runner
    logger.warning("The %s %s, so plain XLA is used.", kernels.name, problem or "fail in another process")
    return None


def _load_weights(checkpoint: Checkpoint, plan: Plan, options: Options, peers: Peers) -> list[Weights]:
    """A shard for each device of this process."""
    kernels, threads = plan.kernels, options.threads or machine.usable_threads()

    def place() -> list[Weights]:
        tensors = checkpoint.read_tensors()
        return place_weights(
            tensors,
            plan.shard,
            plan.formats,
            peers.devices,
            pack_floats=kernels.packs_floats,
            threads=threads,
            tile=kernels.tiles_weights,
        )

    if isinstance(kernels, CpuKernels) and len(peers.devices) == 1:
        return [map_weights(checkpoint, plan.formats, peers.devices[0], lambda: place()[0])]
    return place()
