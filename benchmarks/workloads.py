"""The batches of requests that servers are timed on."""

from typing import NamedTuple


class Workload(NamedTuple):
    clients: int
    prompt: int
    output: int

    @property
    def counted(self) -> int:
        """The tokens that its speed is of."""
        return self.clients * (self.prompt if self.output == 1 else self.output)


WORKLOADS = {
    "prefill": Workload(8, 100, 1),
    "decode-8": Workload(8, 2, 32),
    "decode-1": Workload(1, 2, 32),
    "mixed": Workload(8, 100, 64),
    "mixed-32": Workload(32, 100, 64),
    "long": Workload(1, 3968, 128),
}
