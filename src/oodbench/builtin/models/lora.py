"""Low-rank adapters (Hu et al., 2022), which train in place of a pretrained network's weights."""

import warnings
from typing import Annotated

from pydantic import Field
from torch import nn

from oodbench.api import OnlyWith, UserError

Rank = Annotated[int, Field(ge=0, le=1024), OnlyWith(pretrained=True, frozen=False)]


def add_adapters(net: nn.Module, rank: int) -> None:
    """Freeze `net`, and adapt its linear layers or, if it has none, its convolutions."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer

    layers = dict(net.named_modules())
    # torch's own attention reads its projection's weight, and would pass an adapter by.
    read_directly = [m.out_proj for m in layers.values() if isinstance(m, nn.MultiheadAttention)]
    targets = [
        name
        for name, layer in layers.items()
        if isinstance(layer, nn.Linear | Conv1D) and layer not in read_directly
    ] or [name for name, m in layers.items() if isinstance(m, nn.Conv2d) and m.groups == 1]
    if not targets:
        raise UserError("model.lora needs linear layers or convolutions, and this model has none.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # it sets that for each layer itself
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), net)
