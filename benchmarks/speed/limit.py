"""Print the device, and the most arithmetic that it does in a second, as JSON.

The limit is the fastest large matrix product in the precision that trials use there.
"""

import json
import time

import torch
import torch.nn.functional as F

from oodbench.engine.hardware import Hardware


def main():
    hardware = Hardware.choose("auto", heavy=True)
    side, clock = (8192, time.perf_counter) if hardware.is_gpu else (1536, time.process_time)
    a = torch.randn(side, side, device=hardware.device)
    products = {"BLAS": lambda: a @ a}
    if hardware.precision != "fp32":
        with hardware.autocast():
            low = a.to(torch.get_autocast_dtype(hardware.device.type))
        products[hardware.precision] = lambda: low @ low
    if (
        not hardware.is_gpu and torch.backends.mkldnn.is_available()
    ):  # twice as fast as MKL on some AMD processors
        blocked = a.to_mkldnn()
        products["oneDNN"] = lambda: F.linear(blocked, blocked)

    def seconds(product):
        began = clock()
        product()
        if hardware.is_gpu:
            torch.cuda.synchronize()
        return clock() - began

    rates = {k: 2 * side**3 / min(seconds(p) for _ in range(6)) for k, p in products.items()}
    gpu = f"GPU-{torch.cuda.get_device_properties(0).uuid}" if hardware.is_gpu else None
    found = {"name": hardware.name, "gpu": gpu, "precision": hardware.precision}
    print(json.dumps(found | {"rates": rates}))


if __name__ == "__main__":
    main()
