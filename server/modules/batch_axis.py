"""Puts requests together along the axis that the operator declares to be the batch."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from hlo.compile.input_analyses import InputAnalyses
from hlo.formats.inputs import Arrays, listing
from hlo.formats.program import Function, Slot
from hlo.ir.analyses.axes import Placement
from hlo.ir.error import largest_error
from hlo.ir.tensors import ANY
from hlo.run.examples import random_inputs
from hlo.run.model import Model
from hloserve.model.errors import InputError

logger = logging.getLogger("hloserve")

_SAME_ROW, _OTHER_ROW = 1e-6, 0.02  # How far a row's results may move with its neighbours, and with its place.


class BatchAxis:
    """Joins requests into one run along an axis, and splits the results.

    The inputs that have the outputs' size on that axis are batched. Requests share a run only if their other inputs are
    equal, and if `check` has proved that rows are independent.
    """

    def __init__(self, model: Model, axis: int, max_rows: int) -> None:
        self._axis, self._model = axis, model
        if model.buckets and any(axis in axes for axes in model.buckets.layout.inputs.values()):
            raise InputError(f"axis {axis} is not a batch: it is the length of its buckets")
        sizes = {slot.type.shape[axis : axis + 1] for slot in model.outputs}
        if len(sizes) != 1 or () in sizes:
            raise InputError(f"axis {axis} is not a batch of all its outputs, {listing(model.outputs)}")
        (self._size,) = sizes.pop()
        self._names = [
            slot.name for slot in model.inputs if not slot.default and slot.type.shape[axis : axis + 1] == (self._size,)
        ]
        if not self._names or any(slot.is_state for slot in model.inputs):
            raise InputError(f"axis {axis} is not a batch of its inputs, {listing(model.inputs)}")
        self.capacity = max_rows if self._size == ANY else self._size
        self.is_proved = False

    def with_any_rows(self, slots: Sequence[Slot], *, are_inputs: bool) -> tuple[Slot, ...]:
        """The slots as callers see them, with a dynamic size on the batch axis."""
        return tuple(
            replace(slot, type=slot.type.with_size(self._axis, ANY))
            if not are_inputs or slot.name in self._names
            else slot
            for slot in slots
        )

    def rows(self, arrays: Arrays) -> int:
        counts = {arrays[name].shape[self._axis] for name in self._names if name in arrays}
        if len(counts) != 1:
            raise InputError(f"the inputs must have one size on axis {self._axis}, not {sorted(counts)}")
        rows = counts.pop()
        if rows == 0 or (self._size != ANY and rows > self._size):
            raise InputError(f"the inputs have {rows} rows, and the module takes 1 to {self.capacity}")
        return rows

    def key(self, arrays: Arrays) -> Hashable:
        """Equal for requests that can share a run."""
        if not self.is_proved:
            return object()
        return frozenset(
            (name, np.delete(each.shape, self._axis).tobytes())
            if name in self._names
            else (name, each.shape, each.tobytes())
            for name, each in arrays.items()
        )

    def join(self, requests: Sequence[Arrays]) -> Arrays:
        """The inputs for one run. A dynamic batch is padded to a power of two, with copies of the last row."""
        rows = sum(map(self.rows, requests))
        size = self._padded(rows)
        joined = dict(requests[0])
        for name in self._names:
            whole = np.concatenate([each[name] for each in requests], self._axis)
            joined[name] = whole if rows == size else whole.take(range(size), self._axis, mode="clip")
        return joined

    def bytes_to_join(self, requests: Sequence[Arrays]) -> int:
        rows = sum(map(self.rows, requests))
        given = sum(each[name].nbytes for each in requests for name in self._names)
        return given + (given // rows * size if (size := self._padded(rows)) > rows else 0)

    def _padded(self, rows: int) -> int:
        if self._size != ANY:
            return self._size
        # Padding is more rows, which might change the request's own.
        return max(rows, min(self.capacity, 1 << (rows - 1).bit_length())) if self.is_proved else rows

    def split(self, outputs: Arrays, requests: Sequence[Arrays]) -> list[Arrays]:
        ends = np.cumsum(list(map(self.rows, requests)))
        parts = {name: np.split(np.asarray(array), ends, self._axis) for name, array in outputs.items()}
        return [{name: each[index] for name, each in parts.items()} for index in range(len(requests))]

    def check(self) -> None:
        """Tries to prove that rows are independent. Raises InputError if they are found not to be."""
        functions = [each.function for each in self._model.executables] if self._size != 1 else []
        gaps = [gap for function in functions if (gap := self._gap_in_proof(function))]
        self._check_on_samples()
        self.is_proved = not gaps
        if gaps:
            logger.warning("Axis %d is not proved to be a batch, so each request runs alone: %s", self._axis, gaps[0])

    def _gap_in_proof(self, function: Function) -> str | None:
        """Why the graph does not prove that rows are independent, or None if it does."""
        analyses, batch = InputAnalyses(function), Placement(self._axis)
        if not (followed := analyses.follow(self._names, self._axis)):
            return "the module uses no input that has it"
        if node := followed.mixing:
            raise InputError(
                f"axis {self._axis} is not a batch of {', '.join(self._names[:8])}: "
                f"the {node.name} on line {node.line} makes a row's results depend on the other rows"
            )
        if node := followed.lost:
            return f"it cannot be followed through the {node.name} on line {node.line}"
        results = analyses.graph.results
        if any(followed.placements.get(each, batch) != batch for each in results):
            raise InputError(f"axis {self._axis} is not a batch: an output has the inputs' rows on another axis")
        if not all(each in followed.placements or followed.is_uniform(each, batch) for each in results):
            return "an output may depend on a row's place, or on the number of rows"
        if not analyses.covers_all_sizes:
            return "the module has another graph for each of its flexible sizes"
        return None

    def _check_on_samples(self) -> None:
        """Tests on random inputs that a row's results depend neither on the other rows nor on its place."""
        executable = self._model.executables[0]
        rows = 2 if self._size == ANY else self._size
        types = {
            name: type.with_size(self._axis, rows) if name in self._names else type
            for name, type in executable.function.example().items()
            if not any(slot.default for slot in executable.function.inputs if slot.name == name)
        }
        own, others = random_inputs(types), random_inputs(types, seed=1)

        def first_row_at(row: int, gain: int) -> Arrays:
            arrays = dict(own)
            for name in self._names:
                factor = abs(gain) if types[name].is_integer else gain  # Integers are mostly indices.
                arrays[name] = (others[name] * factor).astype(types[name].dtype)
                np.moveaxis(arrays[name], self._axis, 0)[row] = own[name].take(0, self._axis)
            return row_of(arrays, row)

        def row_of(arrays: Arrays, row: int) -> Arrays:
            outputs = executable(arrays).outputs
            if any(each.shape[self._axis] != rows for each in outputs.values()):
                raise InputError(f"axis {self._axis} is not a batch: its outputs do not have a row for each input's")
            return {name: np.asarray(each).take(row, self._axis) for name, each in outputs.items()}

        alone = row_of(own, 0)
        # Large neighbours show a scale or a limit that is taken over the whole batch.
        trials = [(0, 1, _SAME_ROW), (0, 100, _SAME_ROW), (0, -100, _SAME_ROW), (rows - 1, 1, _OTHER_ROW)]
        if any(largest_error(first_row_at(row, gain), alone) > limit for row, gain, limit in trials):
            raise InputError(
                f"axis {self._axis} is not a batch of {', '.join(self._names[:8])}: "
                "a row's results depend on the other rows, or on its place"
            )
