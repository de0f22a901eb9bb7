"""A module as a function from texts to logits: its inputs' roles, the lengths that it takes, and the padding."""

from bisect import bisect_left

import numpy as np

from hlo.compile.incremental.roles import Inputs
from hlo.ir.passes.pipeline import fix_sizes, flatten
from hlo.ir.tensors import ANY, TensorType
from hlo.run.model import Model
from hloserve.model.errors import InputError
from server.engine.whole.inputs import find_logits, make_inputs, require_texts

DYNAMIC_CONTEXT = 512  # The default for a symbolic length. Each token takes a run on the whole text.
_SHORTEST = 16  # An open length is padded to a power of two from here up, so that few sizes are compiled.


class TextModule:
    """Runs a module on texts."""

    def __init__(self, model: Model, given: Inputs, max_context: int | None) -> None:
        require_texts(given)
        self.model, self.given, self.roles, self.tokens = model, given, dict(given.roles), given.tokens
        batch, self._length = (1, *self.tokens.type.shape)[-2:]
        self.batch, self.logits = max(batch, 1), find_logits(model.outputs, self.tokens)
        self._shortest, longest = given.lengths
        if model.buckets or self._length != ANY:
            longest = max(model.buckets.executables) if model.buckets else self._length
        if longest != ANY and (max_context or 0) > longest:
            raise InputError(f"max_context is {max_context}, but the module takes {longest} tokens")
        self.context = max_context or (DYNAMIC_CONTEXT if longest == ANY else longest)
        if self.context < 2:
            raise InputError("it takes one token at a time; export it for a longer text")
        self._is_open = longest == ANY
        self.may_pad = True  # Whether a text of an open length has the same logits when it is padded.

    def keep_within_bound(self, *, is_asked: bool) -> None:
        """Ends the context at the bound that the module asserts on a symbolic length. One that `is_asked` must fit."""
        if self._is_open and self._refuses(self.context):
            longest = bisect_left(range(self.context), True, lo=min(_SHORTEST, self.context), key=self._refuses) - 1
            if is_asked:
                raise InputError(f"max_context is {self.context}, but the module takes {longest} tokens")
            self.context = longest

    def padded(self, length: int) -> int:
        if self.model.buckets:
            return min(size for size in self.model.buckets.executables if size >= length)
        if self._length != ANY:
            return self._length
        power_of_two = max(_SHORTEST, 1 << (length - 1).bit_length())
        return max(self._shortest, min(self.context, power_of_two if self.may_pad else length))

    def __call__(self, texts: list[list[int]]) -> np.ndarray:
        """The logits, [texts, length, vocabulary]."""
        length = self.padded(max(map(len, texts)))
        return self.run(self.inputs(texts, length), length)[: len(texts)]

    def inputs(self, texts: list[list[int]], length: int) -> dict[str, np.ndarray]:
        return make_inputs(self.roles, self.given.purposes, texts, self.batch, length)

    def run(self, arrays: dict[str, np.ndarray], length: int) -> np.ndarray:
        logits = np.asarray(self.model(arrays).outputs[self.logits.name])
        return logits.reshape(-1, length, logits.shape[-1])

    def _refuses(self, length: int) -> bool:
        function, arrays = self.model.executables[0].function, self.inputs([], length)
        types = function.example() | {name: TensorType(each.shape, each.dtype) for name, each in arrays.items()}
        try:
            lowered = function.lower(types)
            fix_sizes(flatten(lowered.module), lowered.sizes(types, "cpu"))
        except InputError:
            return True
        return False
