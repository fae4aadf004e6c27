"""Imported only by the process that workers are forks of, so that they need import little."""

import gc
from importlib import import_module

# Collecting among these modules' objects would take a second, and copy their pages in each fork.
gc.disable()
for name in ("distributed", "oodbench.study.errands", "torch._dynamo"):  # torch.optim's first use
    import_module(name)
gc.freeze()
gc.enable()
