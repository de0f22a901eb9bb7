"""A mixture of experts as its definition has it: every expert runs on every token, and most get the weight 0."""

import jax

from hloserve.model.kernels.activations import ActivationLike
from hloserve.model.kernels.interface import Experts, Norm, Projection, Residual
from hloserve.model.kernels.routing import choose_experts
from hloserve.model.kernels.xla import XlaLinear, add_residual
from hloserve.model.spec import Routing


class DenseExperts(XlaLinear):
    """Linear layers in which no token's result depends on another's choice of experts, so that one token proves all."""

    def routed(
        self,
        x: jax.Array,
        norm: Norm | None,
        scores: jax.Array,
        experts: Experts,
        routing: Routing,
        activation: ActivationLike,
        residual: Residual | None,
    ) -> jax.Array:
        def run_expert(own: Experts) -> jax.Array:
            gate, up, down = map(Projection, own)
            return self.accumulate(self.gated(x, norm, gate, up, activation), down, None)

        chosen, weights = choose_experts(scores.reshape(-1, routing.experts), routing)
        shares = (jax.nn.one_hot(chosen, routing.experts, dtype=weights.dtype) * weights[..., None]).sum(axis=1)
        results = jax.vmap(run_expert, out_axes=-2)(experts)  # [..., experts, hidden]
        return add_residual((results * shares.reshape(*scores.shape, 1)).sum(axis=-2), residual)
