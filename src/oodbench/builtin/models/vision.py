"""Any of timm's architectures, with a new head."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn

from oodbench.api import (
    SMALL_IMAGES,
    HubName,
    Inputs,
    Model,
    Network,
    OnlyWith,
    Regime,
    Search,
    Task,
    Under,
    UserError,
)
from oodbench.api.images import frozen_features
from oodbench.builtin.models.backbones import Backbone
from oodbench.builtin.models.image_features import ImageFeatures, image_shape, with_frozen_backbone
from oodbench.builtin.models.lora import Rank, add_adapters

_FINE_TUNING = OnlyWith(pretrained=True, frozen=False)


class Timm(Model):
    """An image model from timm, then dropout and a new head."""

    arch: HubName = "resnet50.tv_in1k"
    """A timm name, a timm model on the Hugging Face hub, or a folder that holds one."""
    pretrained: bool = True
    """Start from its published weights, and not from random ones."""
    frozen: bool = False
    """Train only the new layers, on features that are computed once, without augmentation."""
    batch_norm: Annotated[Literal["live", "frozen", "folded"], _FINE_TUNING] = "live"
    """`frozen` keeps the pretrained statistics and trains scale and shift. `folded` merges all
    four into a ResNet's convolutions, and freezes any layer that no convolution directly precedes.
    Without pretrained statistics BatchNorm is always live."""
    dropout: Annotated[
        float,
        Field(ge=0, lt=1),
        Under("domainbed", search=Search(choices=[0.0, 0.1, 0.5]), but=SMALL_IMAGES),
    ] = 0.0
    """Share of the backbone's features that are dropped."""
    hidden: Annotated[int, Field(ge=0, le=65_536)] = 0
    """Width of a new ReLU layer between the backbone and the head; 0 is none."""
    lora: Rank = 0
    """Rank of adapters that train in place of the pretrained weights; 0 trains those."""

    def regime(self) -> Regime:
        return "scratch" if self.lora and not self.frozen else super().regime()

    def build(self, task: Task) -> Network:
        if task.modality != "image":
            raise UserError(f'"timm" needs images, and this dataset has {task.modality} inputs.')
        width = Backbone.find(self.arch, self.pretrained, task.shape).width
        features = nn.Dropout(self.dropout) if self.frozen else self._features(task.shape)
        taps = None if self.frozen else _stages(features.get_submodule("backbone"))
        if self.hidden:
            features = nn.Sequential(features, nn.Linear(width, self.hidden), nn.ReLU())
        return Network(features, nn.Linear(self.hidden or width, task.outputs), taps)

    def encode(self, inputs: Inputs) -> Inputs:
        if not self.frozen or not len(inputs):
            return inputs
        shape = image_shape(inputs)
        found = Backbone.find(self.arch, self.pretrained, shape)
        return frozen_features(inputs, partial(self._features, shape), found.identity, found.width)

    def portable(
        self, net: Network, inputs: Inputs, folder: Path
    ) -> tuple[nn.Module, tuple[Tensor, ...]]:
        if not self.frozen:
            return super().portable(net, inputs, folder)
        return with_frozen_backbone(partial(self._features, image_shape(inputs)), net, inputs)

    def _features(self, shape: tuple[int, ...]) -> nn.Module:
        backbone = Backbone.find(self.arch, self.pretrained, shape)
        net = backbone.create()
        mode = "frozen" if self.frozen else self.batch_norm if self.pretrained else "live"
        # peft makes an adapter of its layer's own class, which must then be a plain one.
        plain = mode == "live" or (mode == "frozen" and self.lora and not self.frozen)
        pairs = [] if plain else list(_convolutions_before_norms(net))
        if mode == "folded" and not pairs:
            raise UserError('model.batch_norm = "folded" needs a ResNet. Use "frozen".')
        for parent, convolution, norm in pairs:
            (_merge if mode == "folded" else _absorb)(parent, convolution, norm)
        if self.lora and not self.frozen:
            add_adapters(net, self.lora)
        return ImageFeatures(net, backbone.mean, backbone.std, mode != "live", self.dropout)


def _stages(net: nn.Module) -> list[nn.Module]:
    """Return the modules that timm names for feature maps: a ResNet's stages, a ViT's blocks."""
    stages = []
    for stage in getattr(net, "feature_info", ()):
        with suppress(AttributeError):  # some are named only for timm's own wrappers
            stages.append(net.get_submodule(stage["module"]))
    return stages


class _NormedConvolution(nn.Conv2d):
    """Applies the frozen BatchNorm that follows it to its weights, which are far fewer than its
    outputs. The parameters and their gradients are those of the two layers."""

    norm: nn.BatchNorm2d

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias - norm.running_mean * scale
        return self._conv_forward(x, self.weight * scale[:, None, None, None], shift)


class _AbsorbedNorm(nn.BatchNorm2d):
    """Holds the parameters, under their usual names, that the convolution before it applies."""

    def forward(self, x: Tensor) -> Tensor:
        return x


def _convolutions_before_norms(net: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
    """Yield the parent and names of each convolution whose output only a BatchNorm reads."""
    from timm.models.resnet import ResNet

    # Elsewhere the order of layers says nothing of the order in which they run.
    if type(net) is ResNet:
        for parent in net.modules():
            if not type(parent).__module__.startswith(("timm.models.resnet", "torch.nn")):
                continue
            for (name, first), (after, second) in itertools.pairwise(parent.named_children()):
                kinds = type(first), type(second)
                if kinds == (nn.Conv2d, nn.BatchNorm2d) and first.bias is None:
                    yield parent, name, after


def _absorb(parent: nn.Module, convolution: str, norm: str) -> None:
    first, second = parent.get_submodule(convolution), parent.get_submodule(norm)
    first.__class__, second.__class__ = _NormedConvolution, _AbsorbedNorm
    vars(first)["norm"] = second  # not a second place in the state dict


def _merge(parent: nn.Module, convolution: str, norm: str) -> None:
    first, second = (getattr(parent, name).eval() for name in (convolution, norm))
    setattr(parent, convolution, nn.utils.fuse_conv_bn_eval(first, second))
    setattr(parent, norm, nn.Identity())
