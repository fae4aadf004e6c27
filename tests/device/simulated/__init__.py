"""A simulated CUDA device. Values are real and computed on the CPU; where they live is pretended.

    with SimulatedDevice() as device:
        run_spec(...)
    device.counts.waits

It raises where CUDA would, and counts what would cost time there. It cannot show what Inductor,
CUDA graphs or cuDNN do, or any time, and autocast follows the CPU's lists of operators.
Nothing of it outlasts the block.
"""

from device.simulated.device import SimulatedDevice
from device.simulated.operators import Counts

__all__ = ["Counts", "SimulatedDevice"]
