"""Any of the `transformers` library's text and image architectures, with a linear head."""

from pathlib import Path
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from oodbench.api import (
    HubName,
    Inputs,
    Model,
    Network,
    NoEffect,
    OnlyWith,
    Regime,
    Task,
    UserError,
)
from oodbench.api.text import Texts
from oodbench.builtin.models.huggingface import images, text
from oodbench.builtin.models.lora import Rank

_ONLY_CLIP = NoEffect("only CLIP and SigLIP have a text encoder to start from")


class Transformers(Model):
    """A text or image model from `transformers`, as the library builds it for classification."""

    arch: HubName = "distilbert/distilbert-base-uncased"
    """A model on the Hugging Face hub, or a folder from `save_pretrained`, with its tokenizer."""
    pretrained: bool = True
    """Start from its published weights, and not from random ones."""
    frozen: bool = False
    """Train only a linear head, on features that are computed once. A text's are the last
    layer's mean over its tokens."""
    lora: Rank = 0
    """Rank of adapters that train in place of the pretrained weights; 0 trains those."""
    max_tokens: Annotated[int, Field(ge=4, le=2**20)] = 512
    """Longer texts are cut to this, or to the model's own limit if that is lower."""
    zero_shot: Annotated[bool, _ONLY_CLIP] = True
    """With CLIP or SigLIP, start the head from what the text encoder makes of the class names."""
    prompt: Annotated[str, Field(pattern=r"\{\}"), OnlyWith(zero_shot=True), _ONLY_CLIP] = (
        "a photo of a {}."
    )
    """The text for each class, with `{}` for its name."""

    def regime(self) -> Regime:
        return "scratch" if self.lora and not self.frozen else super().regime()

    def build(self, task: Task) -> Network:
        if task.modality == "vector":
            raise UserError('"transformers" needs text or images, and this dataset has numbers.')
        return (text if task.modality == "text" else images).build(self, task)

    def encode(self, inputs: Inputs) -> Inputs:
        if isinstance(inputs, Texts):
            return text.encode(self, inputs)
        return images.encode(self, inputs)

    def portable(
        self, net: Network, inputs: Inputs, folder: Path
    ) -> tuple[nn.Module, tuple[Tensor, ...]]:
        if isinstance(inputs, Texts):
            return text.portable(self, net, folder)
        if self.frozen:
            return images.portable(self, net, inputs)
        return super().portable(net, inputs, folder)
