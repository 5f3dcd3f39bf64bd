"""How long a model may take to open and to run, and in how much memory. docs/verification.md has the same numbers."""

from onnxinit.graph.nodes import Graph, Node, scalar
from onnxinit.machine import memory
from onnxinit.ops.facts import Trait
from onnxinit.runtime.child import Budget
from onnxinit.runtime.devices import Device
from onnxinit.storage.model import Model

SECONDS = 600  # ResNet-50 takes 0.02 s on two cores, and a graph of 100,000 nodes opens in 14 s.
LOOP_SECONDS = 5  # for a model with a Loop that only its own results can stop
SECONDS_PER_MB = 0.2  # on top of either: 500 decoding steps, each reading the weights at 2.5 GB/s
COMPILING_SECONDS = 120  # on top, off the CPU, where kernels are compiled at the first run
RETRY_BYTES, RETRY_TIMES_WEIGHTS = 768 << 20, 3  # for each guess at the inputs after the first
RETRY_SECONDS = 10
MAX_COUNTED_STEPS = 1e6
SMALL_BYTES = 64 << 20  # Even a small container holds so many weights twice.


def open_loops(graph: Graph) -> list[Node]:
    """The Loops that have no count, or one that stands for "until the condition fails"."""
    loops = (node for node in graph.nodes if node.bodies and node.has(Trait.LOOPS))
    return [node for node in loops if not node.input(0) or (scalar(node.input(0)) or 0) > MAX_COUNTED_STEPS]


class Budgets:
    def __init__(self, model: Model, device: Device) -> None:
        self.device = device
        self.weight_bytes = sum(payload.nbytes for payload in model.payloads)
        self._extra = SECONDS_PER_MB * self.weight_bytes / 1e6 + (0 if device.is_cpu else COMPILING_SECONDS)
        self.opening = Budget(SECONDS + self._extra)

    @property
    def fits_twice(self) -> bool:
        """Whether there is room for the copies of the weights that optimizing and prepacking make."""
        return self.weight_bytes < SMALL_BYTES or 2 * self.weight_bytes < memory().available_bytes

    def running(self, is_retry: bool = False, may_never_stop: bool = False) -> Budget:
        if may_never_stop:
            seconds = LOOP_SECONDS
        elif is_retry:
            seconds = RETRY_SECONDS
        else:
            seconds = SECONDS
        if is_retry:
            return Budget(seconds + self._extra, RETRY_BYTES + RETRY_TIMES_WEIGHTS * self.weight_bytes)
        return Budget(seconds + self._extra)
