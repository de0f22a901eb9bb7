"""What tuning would make of a function. It runs the rewrites, but packs no weight and compares nothing."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax

from hlo.compile.coverage import Coverage, Share, measure_coverage
from hlo.compile.prepare import prepare
from hlo.compile.rewriter import Rewriter, resident_arguments, why_too_large, why_untunable
from hlo.formats.program import Function, Weight
from hlo.ir.slice import constant_array
from hlo.run.support import boundary_bytes
from hloserve.model.devices import device_memory, platform_of
from hloserve.model.errors import InputError

_LISTED = 6


def preview_tuning(function: Function, device: jax.Device) -> Coverage:
    """How much of a function the tuned kernels would cover.

    Constants whose values were elided count as the weights that they would be.
    """
    types = function.example()
    try:
        lowered = function.lower(types)
        if obstacle := why_too_large(sum(boundary_bytes(function, lowered, types).values()), device_memory(device)):
            return Coverage(obstacle=obstacle)
        prepared = prepare(lowered.module, lowered.sizes(types, platform_of(device)))
        if obstacle := why_untunable(prepared):
            return Coverage(obstacle=obstacle)
        arguments = resident_arguments(function, lowered.arguments, frozenset())
        readers = {at: None if x.missing else x.read for at, x in enumerate(arguments) if isinstance(x, Weight)}
        for index, node in enumerate(prepared.constants, len(arguments)):
            readers[index] = None if node.is_elided else partial(constant_array, node)
        rewriter = Rewriter(prepared.graph, readers, device)
        return measure_coverage(rewriter.rewritten(rewriter.rewrites), rewriter.scope)
    except InputError as error:
        return Coverage(obstacle=str(error))
    except Exception as error:  # The rest of the summary is still of use.
        return Coverage(obstacle=f"a rewrite fails on it ({type(error).__name__})")


def tuning_rows(coverage: Coverage) -> Iterator[tuple[str, str]]:
    if coverage.obstacle:
        yield "Tuned", f"no: {coverage.obstacle}"
        return
    total = max(1, sum(each.flops for each in (*coverage.tuned, *coverage.left)))
    yield "Tuned", f"{coverage.tuned_share:.1%} of the FLOPs, and {coverage.folded:,} operations are folded at load"
    yield from _share_rows(coverage.tuned, total)
    if coverage.unpacked:
        yield "", f"The weights of {coverage.unpacked:,} are inputs. `serve --inputs` would let them be packed once."
    yield "Left to XLA", f"{sum(each.flops for each in coverage.left) / total:.1%} of the FLOPs"
    yield from _share_rows(coverage.left, total)


def _share_rows(shares: Sequence[Share], total: int) -> Iterator[tuple[str, str]]:
    for each in shares[:_LISTED]:
        lines = sorted(set(each.lines))
        shown = ", ".join(map(str, lines[:3])) + (", ..." if len(lines) > 3 else "")
        where = f"lines {shown}" if len(lines) > 1 else f"line {shown}"
        why = f": {each.why}" if each.why else ""
        yield "", f"{each.flops / total:6.1%}  {len(each.lines):,} x {each.what} ({where}){why}"
    if rest := shares[_LISTED:]:
        yield "", f"{sum(each.flops for each in rest) / total:6.1%}  {sum(len(each.lines) for each in rest):,} others"
