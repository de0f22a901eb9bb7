"""Places a fault that leaves the blocks tangled, where an edit or a pass has given one operation a wrong operand."""

from dataclasses import replace

from hlo.ir.module import Module
from hlo.ir.operations import line_of, walk
from hlo.verify.finding import Finding


def with_miswiring(finding: Finding, module: Module) -> Finding:
    """Moves a finding to the operation that was given a wrong operand, if there is a sign of one.

    Exporters leave no dead code. So if exactly one value is unused, it is the operand that was meant, and the fault is
    at the next operation that takes an earlier value of its type.
    """
    operations = [op for op in walk(module.parsed.operation) if len(op.results) == 1]
    unused = [op for op in operations if op.operands and next(iter(op.result.uses), None) is None]
    if len(unused) != 1:
        return finding
    line, type = line_of(unused[0].location), unused[0].result.type
    earlier = {op.result for op in operations if op.result.type == type and line_of(op.location) < line}
    for op in operations[operations.index(unused[0]) + 1 :]:
        if any(each in earlier and len(list(each.uses)) > 1 for each in op.operands):
            message = f"{finding.message}; nothing uses the result of line {line}, and this takes an earlier one"
            return replace(finding, message=message, line=line_of(op.location))
    return finding
