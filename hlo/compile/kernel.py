"""A node that stands for a call of one of our kernels, until `lower` packs its weights and writes the custom call."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from hlo.ir.builder import Builder
from hlo.ir.editor import Editor
from hlo.ir.graph import RAISED, Node, Value
from hlo.ir.tensors import TensorType
from hloserve.model.kernels.activations import Activation
from hloserve.model.kernels.calls import Window
from hloserve.model.kernels.scores import ScoreChange

FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Kernel:
    """One call of a kernel, with the fields of hloserve.model.kernels.calls.

    dense      x is [rows, inputs], and the matrix [outputs, inputs]. With a function, it also gives the mapped rows.
    experts    x is [rows, inputs], and the choices [rows, 1]. The matrix has each expert's outputs in whole panels.
    convolve   x is [batch, height, width, inputs], and the matrix [outputs, rows, columns, inputs].
    slide      x is the same, and any weights are [rows, columns, channels].
    map_rows   x is [rows, columns].
    flash      x has the queries. It and the other tensors are [heads, rows, columns].
    """

    name: str
    x: Value
    shape: tuple[int, ...]  # Of its result.
    # Before the product.
    function: str | None = None
    epsilon: float = 0.0
    gain: Value | None = None
    shift: Value | None = None
    # The product.
    matrix: Value | None = None
    choices: Value | None = None
    weights: Value | None = None
    window: Window | None = None
    # Attention.
    keys: Value | None = None
    values: Value | None = None
    sinks: Value | None = None
    scale: float = 1.0
    changes: tuple[ScoreChange, ...] = ()
    # After the product.
    bias: Value | None = None
    addend: Value | None = None
    activation: Activation = Activation()  # noqa: RUF009
    factor: Value | None = None
    residual: Value | None = None

    @classmethod
    def of(cls, node: Node | None) -> "Kernel | None":
        if not node or not node.is_raised:
            return None
        settings: dict[str, Any] = dict(node.attributes)
        operands = iter(node.operands)
        settings.update((role, next(operands)) for role in settings.pop("roles"))
        settings["changes"] = tuple(x._replace(tensor=x.tensor and next(operands)) for x in settings["changes"])
        return cls(**settings)

    @classmethod
    def all(cls, editor: Editor, *names: str, backwards: bool = False) -> Iterator[tuple[Node, "Kernel"]]:
        return ((node, kernel) for node in editor.nodes(names, backwards=backwards) if (kernel := cls.of(node)))

    @property
    def has_epilogue(self) -> bool:
        return bool(self.addend or self.activation.name or self.factor or self.residual)

    def add_to(self, builder: Builder) -> list[Value]:
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        operands = {role: each for role, each in given.items() if isinstance(each, Value)}
        settings: dict[str, Any] = {key: each for key, each in given.items() if key not in operands}
        gives_mapped_rows = self.name == "dense" and self.function
        shapes = [self.shape, self.x.shape] if gives_mapped_rows else [self.shape]
        types = [TensorType(shape, FLOAT32) for shape in shapes]
        settings["roles"] = tuple(operands)
        # A node's attributes hold no values, so True stands for a change's tensor.
        settings["changes"] = tuple(each._replace(tensor=each.tensor and True) for each in self.changes)
        tensors = [each.tensor for each in self.changes if each.tensor]
        return builder.add(RAISED + self.name, [*operands.values(), *tensors], types, settings)


def are_float32(*values: Value) -> bool:
    """Whether all are float32 and not empty, which is what the kernels take."""
    return all(each.type.dtype == FLOAT32 and each.type.size for each in values)


def why_not_float32(node: Node) -> str | None:
    return None if are_float32(*node.operands, *node.results) else "the kernels compute in float32"
