"""A LoRA adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open

from hloserve.checkpoints.checkpoint import Checkpoint
from hloserve.checkpoints.files import reading
from hloserve.checkpoints.formats.peft_config import CONFIG, LoraConfig, read_config
from hloserve.checkpoints.formats.peft_copies import difference
from hloserve.checkpoints.matching import names_in_file, pair_order
from hloserve.model.errors import InputError, about
from hloserve.model.families import families
from hloserve.model.spec import ModelSpec, WeightSpec, split_name
from hloserve.model.weights.adapters import Adapter, Factors

logger = logging.getLogger("hloserve")

WEIGHTS = "adapter_model.safetensors"

_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?:embedding_)?(?P<factor>[AB])(?:\.weight)?")
_COPY = re.compile(r"base_model\.model\.(?P<module>.+?)(?P<wrapped>\.base_layer)?\.weight")

Matrices = dict[str, list[str]]  # For each stored name, the matrices of `ModelSpec.weights` that it holds.


def open_peft(folder: Path, name: str, base: Checkpoint) -> Adapter:
    config, file, spec = read_config(folder), folder / WEIGHTS, base.spec
    if not file.exists():
        raise InputError(f"{folder} has no {WEIGHTS}; pickled .bin weights are not read")
    matrices = _matrices_by_module(spec)
    with reading(file):
        modules, copies = _read_tensors(file, config, matrices, spec)
        factors: dict[str, Factors] = {}
        for module, tensors in modules.items():
            with about(module):
                factors |= _split(_factors(config, module, tensors), _members(module, matrices), spec)
        if not factors:
            raise InputError(f"it holds no LoRA factors for the target_modules of {CONFIG}")
        if config.ensure_weight_tying and spec.tied_embeddings and {"embedding", "head"} & factors.keys():
            raise InputError("ensure_weight_tying cannot be applied")
    for matrix, change in _changes(copies, base):
        factors[matrix] = factors[matrix].plus(change) if matrix in factors else change
    return Adapter(name, factors)


def _read_tensors(
    file: Path, config: LoraConfig, matrices: Matrices, spec: ModelSpec
) -> tuple[dict[str, dict[str, np.ndarray]], dict[str, np.ndarray]]:
    """The factors of each targeted module, and the adapter's copies of the model's matrices."""
    modules: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    copies: dict[str, np.ndarray] = {}
    unused = []
    with safe_open(file, "numpy") as contents:
        for key in contents.keys():  # noqa: SIM118 (not a mapping)
            if found := _FACTOR.fullmatch(key):
                if config.targets(found["module"]):
                    modules[found["module"]][found["factor"]] = contents.get_tensor(key).astype(np.float32)
                else:
                    unused.append(key)
            elif found := _COPY.fullmatch(key):
                with about(f"the tensor {key}"):
                    members = _members(found["module"], matrices)
                    # Wrapping moves a module's weight to base_layer, and PEFT loads a copy only by the weight's name.
                    if bool(found["wrapped"]) == config.targets(found["module"]):
                        copies |= _split_copy(contents.get_tensor(key), members, spec)
                    else:
                        unused.append(key)
            else:
                raise InputError(f"the tensor {key} is no LoRA factor; saved modules and biases cannot be applied")
    if unused:
        message = "%s: %d tensors, such as %s, do not fit the target_modules of %s. As in PEFT, they are left out."
        logger.warning(message, file, len(unused), unused[0], CONFIG)
    return modules, copies


def _changes(copies: Mapping[str, np.ndarray], base: Checkpoint) -> Iterator[tuple[str, Factors]]:
    """What the copies add to each matrix. A tied table is one weight, over which the head's copy is loaded last."""
    is_tied = base.spec.tied_embeddings
    by_weight = {"embedding" if is_tied and name == "head" else name: copies[name] for name in sorted(copies)}
    for name, copy in by_weight.items():
        if not (change := difference(copy, base.tensors[name])):
            continue
        if name != "embedding":
            yield name, change
            continue
        yield name, Factors(change.up.T, change.down.T)  # An embedding's inputs are its rows.
        if is_tied:
            yield "head", change


def _factors(config: LoraConfig, module: str, tensors: dict[str, np.ndarray]) -> Factors:
    rank, scale = config.rank(module), config.scale(module)
    down, up = tensors.get("A"), tensors.get("B")
    if down is None or up is None or (down.ndim, up.ndim) != (2, 2) or {len(down), up.shape[1]} != {rank}:
        raise InputError(f"it needs lora_A and lora_B of rank {rank}, as {CONFIG} says")
    if not (np.isfinite(down).all() and np.isfinite(up).all() and np.isfinite(scale)):
        raise InputError("its factors are not finite")
    return Factors(down * np.float32(scale), up)


def _matrices_by_module(spec: ModelSpec) -> Matrices:
    """The matrices that each PyTorch module's name stands for. A fused module has several.

    Every family's names are included, since a GGUF file or a dump has none.
    """
    names = [name for name, weight in spec.weights.items() if len(weight.shape) == 2]
    found: Matrices = defaultdict(list)
    for family in set(families().values()):
        for name in dict.fromkeys([*names, "head"]):
            for stored in (
                names_in_file(name, family.weight_names) if split_name(name)[0] in family.weight_names else ()
            ):
                found[stored] += [name] if name not in found[stored] else []
    return found


def _members(module: str, matrices: Matrices) -> list[str]:
    spellings = (family.weight_name(f"{module}.weight") for family in families().values())
    if not (members := next((matrices[each] for each in spellings if each in matrices), None)):
        hint = "; LoRA on experts is not implemented" if "expert" in module else ""
        raise InputError(f"the model has no such matrix to adapt{hint}")
    return members


def _split(whole: Factors, members: list[str], spec: ModelSpec) -> dict[str, Factors]:
    needed = _fused_shape(members, spec)
    needed = needed[::-1] if members == ["embedding"] else needed
    if (shape := (len(whole.up), whole.down.shape[1])) != needed:
        raise InputError(f"it adapts a matrix of {list(shape)}, but this model's is {list(needed)}")
    return {name: Factors(whole.down, up) for name, up in _split_rows(whole.up, members, spec).items()}


def _split_copy(copy: np.ndarray, members: list[str], spec: ModelSpec) -> dict[str, np.ndarray]:
    if copy.shape != (needed := _fused_shape(members, spec)):
        raise InputError(f"it has shape {list(copy.shape)}, but this model's is {list(needed)}")
    if not np.isfinite(copy).all():
        raise InputError("it is not finite")
    return _split_rows(copy, members, spec)


def _split_rows(rows: np.ndarray, members: list[str], spec: ModelSpec) -> dict[str, np.ndarray]:
    """Each member's part of a module's rows, in the order in which the model holds them."""
    weights = [_weight(name, spec) for name in members]
    parts = dict(zip(members, np.split(rows, np.cumsum([x.shape[0] for x in weights[:-1]], dtype=int)), strict=True))
    for (name, part), weight in zip(parts.items(), weights, strict=True):
        if weight.rotated_dims:
            heads = part.reshape(-1, spec.head_dim, part.shape[1])
            parts[name] = heads[:, pair_order(spec, weight.rotated_dims)].reshape(part.shape)
    return parts


def _fused_shape(members: list[str], spec: ModelSpec) -> tuple[int, int]:
    shapes = [_weight(name, spec).shape for name in members]
    return sum(shape[0] for shape in shapes), shapes[0][1]


def _weight(name: str, spec: ModelSpec) -> WeightSpec:
    return spec.weights["embedding" if name == "head" else name]
