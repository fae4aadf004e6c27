"""Finding the parts of a model, whatever its architecture calls them."""

from torch import nn

from oodbench.builtin.models.lora import add_adapters


def take_head(model: nn.Module, outputs: int) -> int:
    """Remove a classifier's last linear layer, and return the width of what it took."""
    name, old = [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == outputs
    ][-1]
    model.set_submodule(name, nn.Identity())
    return old.in_features


def new_head(width: int, outputs: int) -> nn.Linear:
    head = nn.Linear(width, outputs)
    nn.init.normal_(head.weight, std=0.02)  # as BERT's family does
    nn.init.zeros_(head.bias)
    return head


def blocks(model: nn.Module) -> list[nn.Module]:
    """Return the layers or stages that the model repeats."""
    return list(next((m for m in model.modules() if isinstance(m, nn.ModuleList)), []))


def adapt(model: nn.Module, rank: int) -> None:
    """Give the pretrained part adapters. Layers that are new still train whole."""
    add_adapters(getattr(model, "base_model", model), rank)
    for name, parameter in model.named_parameters():
        if "pooler." in name:  # which a checkpoint may lack
            parameter.requires_grad_()
