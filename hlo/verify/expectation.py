"""What a module is checked against: a Llama, a family, whichever family is nearest, or one model's config."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from hlo.verify.finding import Finding, MismatchError
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.positions import has_usual_frequencies
from hlo.verify.signature import ROPE_ROLES
from hloserve.model.errors import InputError
from hloserve.model.families import families
from hloserve.model.families.nearest import Difference, differences, majority, nearest_family, nearest_spec
from hloserve.model.spec import ModelSpec, Rope

AUTO = "auto"
_SIZES = ("layers", "hidden_size", "heads", "kv_heads", "head_dim", "vocab_size")
# The fields of a spec that a module may leave to its caller, and the roles of the arguments that then set them.
_SET_BY_ARGUMENTS = {
    "norm_eps": {"epsilon"},
    "rope": set(ROPE_ROLES),
    "score_scale": {"scale"},
    "window": {"mask"},
    "embedding_scale": {"embedding_scale"},
}


class Target(NamedTuple):
    """The model that a module is compared with, and its family's name."""

    family: str
    spec: ModelSpec


@dataclass(frozen=True)
class Expectation:
    """What the user says that the module is, with --family, --config or --weights. By default it is a plain Llama."""

    family: str | None = None
    config: ModelSpec | None = None
    source: str = ""  # The file or checkpoint that the config came from.
    context: int | None = None  # The length up to which positions are to be checked.

    def __post_init__(self) -> None:
        if self.family not in (None, AUTO, *families()):
            raise InputError(f"--family takes {AUTO} or one of {', '.join(families())}, not {self.family!r:.80}")

    @property
    def is_plain_llama(self) -> bool:
        return not self.family and not self.config

    def target(self, binding: Binding, measured: ModelSpec) -> Target:
        """The model that the module should compute. What the expectation leaves open is taken from `measured`."""
        if self.is_plain_llama:
            spec = _plain_llama(binding, measured)
            return Target(nearest_family(spec).model_type, spec)
        family = families()[self.family] if self.family in families() else nearest_family(self.config or measured)
        if not self.config:
            return Target(family.model_type, nearest_spec(family, measured))
        for each in differences(measured, self.config):
            # A module may take a tied head's matrix twice.
            if each.field in _SIZES or (each.field == "tied_embeddings" and each.first):
                raise MismatchError(Finding(message=self.explain(each), part="configuration"))
        return Target(family.model_type, replace(self.config, tied_embeddings=measured.tied_embeddings))

    def explain(self, difference: Difference) -> str:
        own, theirs = map(describe_value, (difference.first, difference.second))
        return f"{difference.field} is {own} in the module, but {theirs} in {self.source or 'the Flax model'}"


def known_differences(binding: Binding, measured: ModelSpec) -> list[Difference]:
    """Where the measured model differs from the target, in the fields that the module itself fixes."""
    signature = binding.signature
    left_to_caller = {port.role for index, port in enumerate(signature.arguments) if index not in binding.weights}

    def is_known(each: Difference) -> bool:
        if each.field == "window" and not each.first and each.second >= signature.reach:
            return False  # The module is too short to show the target's window.
        return left_to_caller.isdisjoint(_SET_BY_ARGUMENTS.get(each.field, ()))

    tolerance = 0.01 if binding.is_widened else 1e-4
    return list(filter(is_known, differences(measured, signature.config, tolerance, signature.slots)))


def describe_value(value: object) -> str:
    """A field of a spec, as a message gives it."""
    if isinstance(value, Rope):
        traits = [f"base {value.theta:g} on {value.dims} elements"]
        if value.stretch:
            traits.append("scaled")
        if value.scale != 1:
            traits.append(f"times {value.scale:.4g}")
        return ", ".join(traits)
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _plain_llama(binding: Binding, measured: ModelSpec) -> ModelSpec:
    """The Llama nearest to the measured model. It may have biases on q, k and v, and a window too wide to matter."""
    signature, usual = binding.signature, binding.sizes.config.layers[0]
    rope = majority([layer.rope for layer in measured.layers if layer.rope] or [Rope(dims=measured.head_dim)])
    is_plain = rope.dims == measured.head_dim and (has_usual_frequencies(rope) or signature.find(*ROPE_ROLES))
    usual = replace(
        usual,
        rope=Rope(dims=measured.head_dim, theta=rope.theta, stretch=rope.stretch if is_plain else ()),
        qkv_bias=majority(layer.qkv_bias for layer in measured.layers),
        ffn_size=majority(layer.ffn_size for layer in measured.layers),
    )
    reach = signature.reach
    layers = (replace(usual, window=each.window if (each.window or 0) >= reach else None) for each in measured.layers)
    return replace(binding.sizes.config, norm_eps=measured.norm_eps, layers=tuple(layers))
