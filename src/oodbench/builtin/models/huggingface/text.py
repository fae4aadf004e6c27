"""A text model: its network, its tokens and its exported form."""

from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from oodbench.api import Inputs, Network, Task
from oodbench.api.text import Texts, TokenBatch, fixed_backbone, frozen_features
from oodbench.builtin.models.huggingface import hub, parts
from oodbench.builtin.models.huggingface.tokenizers import (
    Tokeniser,
    separator,
    text_config,
    tokenised,
)

if TYPE_CHECKING:
    from oodbench.builtin.models.huggingface.model import Transformers

# All but cuDNN's, which makes a new plan for every shape, and each batch of texts has its own.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def build(settings: "Transformers", task: Task) -> Network:
    if settings.frozen:
        return Network(nn.Identity(), nn.Linear(_frozen_width(settings), task.outputs))
    from transformers import AutoModelForSequenceClassification as Auto

    config = text_config(settings.arch, task.outputs)
    model = hub.load_model(Auto, settings.arch, config, settings.pretrained)
    head = parts.new_head(parts.take_head(model, task.outputs), task.outputs)
    if settings.lora:
        parts.adapt(model, settings.lora)
    features = _Pooled(model, separator(settings.arch, config))
    return Network(features, head, parts.blocks(model)).train()


def encode(settings: "Transformers", texts: Texts) -> Inputs:
    tokens = tokenised(texts, settings.arch, settings.max_tokens)
    if not settings.frozen:
        return tokens
    key = hub.weights_key(settings.arch, settings.pretrained)
    return frozen_features(tokens, partial(_backbone, settings), key, _frozen_width(settings))


def portable(
    settings: "Transformers", net: Network, folder: Path
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    tokeniser = Tokeniser.of(settings.arch, settings.max_tokens)
    tokeniser.save(folder / "tokenizer")
    batch = tokeniser.tokenizer(["a", "a b c"], padding=True, return_tensors="pt")
    if settings.frozen:
        whole = _FromTokens(fixed_backbone(partial(_backbone, settings)), net)
    else:
        whole = _FromTokens(nn.Identity(), net)
    return whole, (batch["input_ids"], batch["attention_mask"])


def _backbone(settings: "Transformers") -> nn.Module:
    from transformers import AutoModel

    config = text_config(settings.arch)
    model = hub.load_model(AutoModel, settings.arch, config, settings.pretrained)
    encoder = model.get_encoder() if config.is_encoder_decoder else model
    return _Averaged(encoder, separator(settings.arch, config))


def _frozen_width(settings: "Transformers") -> int:
    ids = torch.ones((1, 2), dtype=torch.long)
    backbone = partial(_backbone, settings)
    return hub.width(settings.arch, settings.pretrained, backbone, _Padded(ids, ids))


class _Padded:
    """Rows that a user has padded, as the one pass of a `TokenBatch`."""

    positions = None

    def __init__(self, ids: Tensor, mask: Tensor) -> None:
        self.passes = [(ids, mask)]


class _Pooled(nn.Module):
    """Runs a sequence classifier that has lost its last layer, so that its logits are features."""

    def __init__(self, backbone: nn.Module, separator: int | None) -> None:
        super().__init__()
        self.backbone, self.separator = backbone, separator
        _keep_masks_on_the_device()

    def forward(self, batch: TokenBatch | _Padded) -> Tensor:
        if batch.positions is None:
            return self.pool(*batch.passes[0])
        with sdpa_kernel(_ATTENTION):
            pooled = [self.pool(ids, mask) for ids, mask in batch.passes]
        return torch.cat(pooled).index_select(0, batch.positions)

    def pool(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.run(ids, mask).logits

    def run(self, ids: Tensor, mask: Tensor) -> Any:
        segments = {}
        if self.separator is not None:
            ends = (ids == self.separator).long()
            segments["token_type_ids"] = (ends.cumsum(1) - ends).clamp(max=1)
        return self.backbone(input_ids=ids, attention_mask=mask, return_dict=True, **segments)


class _Averaged(_Pooled):
    def pool(self, ids: Tensor, mask: Tensor) -> Tensor:
        return (self.run(ids, mask)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class _FromTokens(nn.Module):
    """The whole network on one padded batch."""

    def __init__(self, frozen: nn.Module, net: Network) -> None:
        super().__init__()
        self.frozen, self.net = frozen, net

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.net(self.frozen(_Padded(input_ids, attention_mask)))


@cache
def _keep_masks_on_the_device() -> None:
    """The library drops a mask that hides nothing. To find that out, it waits for the GPU."""
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

    def mask(*positional: Any, **named: Any) -> Tensor | None:
        if (padding := named.get("attention_mask")) is not None and padding.device.type != "cpu":
            named |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return sdpa_mask(*positional, **named)

    AttentionMaskInterface.register("sdpa", mask)
