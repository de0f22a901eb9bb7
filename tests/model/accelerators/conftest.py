from functools import partial

import jax
import pytest
from jax._src.literals import TypedInt
from jax.experimental import pallas

from tests.model.accelerators.triton_interpreter import interpret

pytest.importorskip("triton", reason="Triton is built for Linux only")


@pytest.fixture(scope="module")
def interpreted():
    """The GPU's and the TPU's kernels run on the CPU, in Triton's and Pallas' interpreters."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hloserve.model.kernels.triton.launch.run", interpret)
        patch.setattr(pallas, "pallas_call", partial(pallas.pallas_call, interpret=True))
        patch.setattr(TypedInt, "shape", (), raising=False)  # JAX 0.10's interpreter asks an integer for its shape.
        jax.clear_caches()
        yield
    jax.clear_caches()  # Or a later test would lower the interpreted kernels.
