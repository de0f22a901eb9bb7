"""The step that the engine would derive from a language model's graph. No weight is packed, and nothing is compared."""

from dataclasses import dataclass

from hlo.compile.incremental.derive import derive_program
from hlo.compile.incremental.obstacle import NotIncrementalError, failure_as_obstacle
from hlo.compile.incremental.roles import read_inputs
from hlo.formats.program import Program
from hloserve.model.errors import InputError


@dataclass
class StepSummary:
    """The fields are the keys of its JSON."""

    obstacle: str | None = None  # The line that stands in the way. If there is one, the rest is 0.
    context: int = 0
    attentions: int = 0
    states: int = 0  # The recurrent states of one text.

    def describe(self) -> str:
        if self.obstacle:
            return f"no: {self.obstacle}"
        return (
            f"yes, with a context of {self.context:,}; paged attentions: {self.attentions}, "
            f"recurrent states: {self.states}"
        )


def preview_step(program: Program) -> StepSummary | None:
    """None for a module that is no language model, or whose inputs are not all known."""
    try:
        with failure_as_obstacle():
            spec = derive_program(program, read_inputs)[2].program.spec
    except NotIncrementalError as error:
        return StepSummary(obstacle=str(error))
    except InputError:
        return None
    return StepSummary(None, spec.max_positions, len(spec.attentions), len(spec.states))
