"""The command line on the simulated device: `python -m device.simulated run SPEC --workers 0`."""

from device.simulated import SimulatedDevice

from oodbench.cli import main

with SimulatedDevice() as device:
    try:
        main()
    finally:
        print(f"On the simulated device: {device.counts}")
