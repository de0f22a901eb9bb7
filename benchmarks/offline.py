"""Lowers and compiles a model's real steps for an accelerator that is not here, from shapes alone.

Lowering for a GPU needs Triton, which compiles the kernels then. Compiling the rest needs JAX's CUDA plugin and
`ptxas`, but no driver.
"""

from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, make_single_device_sharding

from hloserve.checkpoints.checkpoint import Checkpoint
from hloserve.checkpoints.formats.huggingface import absent_tensors
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.paging import StepShape
from hloserve.model.spec import ModelSpec
from hloserve.model.weights.formats import FORMATS
from hloserve.model.weights.tiled import TiledMatrix, is_tiled
from server.engine.options import Options
from server.engine.plan import Plan, make_plan
from server.engine.runners.step import StepProgram
from server.engine.startup.start import choose_kernels

DEVICE_KINDS = {"cuda": "NVIDIA H100 80GB HBM3", "tpu": "TPU v5 lite"}


class Gpu(NamedTuple):
    """What decides whether a kernel compiles."""

    major: int
    minor: int
    shared_memory: int  # The KiB that one program may have.

    @property
    def capability(self) -> int:
        return 10 * self.major + self.minor


GPUS = {
    "A100": Gpu(8, 0, 163),
    "L4": Gpu(8, 9, 99),
    "H100": Gpu(9, 0, 227),
    "B200": Gpu(10, 0, 227),
    "RTX 5090": Gpu(12, 0, 99),
}


def plan_for(spec: ModelSpec, platform: str, format: str, memory: int, capability: int = 90, **options: Any) -> Plan:
    """The plan for a checkpoint whose matrices are stored in `format`."""
    checkpoint = Checkpoint("shapes", spec, absent_tensors(Path(), spec.weights, FORMATS[format]), Tokenizer())
    chosen = Options(**options)
    return make_plan(checkpoint, chosen, memory, choose_kernels(platform, chosen, capability))


def abstract_step(plan: Plan, shape: StepShape) -> tuple[Any, tuple[Any, ...]]:
    """The jitted step for one device, and its arguments as shapes."""
    weights = {}
    for name, weight in plan.spec.weights.items():
        format = plan.formats[name]
        if is_tiled(format, weight.shape):
            weights[name] = TiledMatrix.abstract(format, weight.shape)
        else:
            weights[name] = jax.ShapeDtypeStruct(weight.shape, format.dtype)
    program = StepProgram(plan, shape, jax.devices("cpu")[:1])
    parameters, *others = program.argument_shapes(weights)
    leaves, structure = jax.tree.flatten(parameters)
    return program.jitted(structure), (leaves, *others)


def lower_step(plan: Plan, shape: StepShape, platform: str) -> jax.stages.Lowered:
    """This runs Triton's compiler or Pallas' lowering too, which refuse blocks and operations that a device lacks."""
    function, arguments = abstract_step(plan, shape)
    device = AbstractDevice(DEVICE_KINDS[platform], 1, "gpu" if platform == "cuda" else platform)
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("only",), abstract_device=device)):
        return function.trace(*arguments).lower(lowering_platforms=(platform,))


def compile_step(plan: Plan, shape: StepShape, gpu: Gpu) -> jax.stages.Compiled:
    """By XLA's real compiler. Nothing is autotuned, and the result cannot run."""
    function, arguments = abstract_step(plan, shape)
    (device,) = topologies.get_topology_desc("offline", "cuda", target_config=_target(gpu), topology="1x1x1").devices
    sharding = make_single_device_sharding(device)
    placed = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding), arguments)
    return function.lower(*placed).compile()


def _target(gpu: Gpu) -> str:
    """XLA's GpuTargetConfigProto, as text. The figures that only steer its heuristics are an H100's."""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{DEVICE_KINDS["cuda"]}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.major} minor: {gpu.minor} }}
            shared_memory_per_block: {48 * 1024}
            shared_memory_per_block_optin: {gpu.shared_memory * 1024}
            shared_memory_per_core: {(gpu.shared_memory + 1) * 1024}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            registers_per_block_limit: 65536 registers_per_core_limit: 65536
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
            device_memory_size: {80 * 2**30} memory_bandwidth: {3350 * 10**9} l2_cache_size: {50 * 2**20}
        }}
    """
