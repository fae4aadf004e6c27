"""An image model: a classifier without its last layer, a bare encoder, or CLIP's image side."""

import inspect
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oodbench.api import Inputs, Network, Task, UserError
from oodbench.api.files import digest, read_cached
from oodbench.api.images import frozen_features
from oodbench.builtin.models.huggingface import hub, parts
from oodbench.builtin.models.image_features import ImageFeatures, image_shape, with_frozen_backbone

if TYPE_CHECKING:
    from oodbench.builtin.models.huggingface.model import Transformers

_PROMPTS_PER_PASS = 256


def build(settings: "Transformers", task: Task) -> Network:
    width = _width(settings, task.shape)
    if settings.frozen:
        net = Network(nn.Identity(), nn.Linear(width, task.outputs))
    else:
        features = _features(settings, task.shape)
        net = Network(features, parts.new_head(width, task.outputs), parts.blocks(features))
    if settings.zero_shot and settings.pretrained and task.class_names:
        _start_from_names(net.head, settings, task)
    return net


def encode(settings: "Transformers", inputs: Inputs) -> Inputs:
    if not settings.frozen or not len(inputs):
        return inputs
    shape, key = image_shape(inputs), hub.weights_key(settings.arch, settings.pretrained)
    return frozen_features(
        inputs, partial(_features, settings, shape), key, _width(settings, shape)
    )


def portable(
    settings: "Transformers", net: Network, inputs: Inputs
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    return with_frozen_backbone(partial(_features, settings, image_shape(inputs)), net, inputs)


def _width(settings: "Transformers", shape: tuple[int, ...]) -> int:
    backbone = partial(_features, settings, shape)
    return hub.width(settings.arch, settings.pretrained, backbone, torch.zeros(1, *shape))


def _features(settings: "Transformers", shape: tuple[int, ...]) -> nn.Module:
    import transformers

    arch, config = settings.arch, hub.load_config(settings.arch)
    vision = getattr(config, "vision_config", config)
    if not hasattr(vision, "num_channels"):
        raise UserError(
            f'"{arch}" needs text, and this dataset has images. Set model.arch to an image '
            'model, such as "facebook/dinov2-small".'
        )
    if shape[0] not in (1, vision.num_channels):
        raise UserError(
            f'"{arch}" takes {vision.num_channels} channels, and these images have {shape[0]}. '
            'The model "timm" adapts to any number.'
        )
    if hasattr(vision, "mask_ratio"):  # a masked autoencoder hides most patches
        vision.mask_ratio = 0.0
    load = partial(hub.load_model, arch=arch, config=config, pretrained=settings.pretrained)
    kind = _Encoder
    if _pairs_with_text(config):
        model, kind = _without_text(load(transformers.AutoModel)), _Embedder
    elif type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        config.num_labels = 2
        model = load(transformers.AutoModelForImageClassification)
        parts.take_head(model, 2)
    else:
        model = load(transformers.AutoModel)
    if settings.lora and not settings.frozen:
        parts.adapt(model, settings.lora)
    resized = getattr(vision, "image_size", None) not in (shape[1], shape[1:], list(shape[1:]))
    backbone = kind(model, resized)
    mean, std = hub.load_normalisation(arch, config, vision.num_channels)
    return ImageFeatures(backbone, mean, std, keep_statistics=settings.pretrained)


class _Encoder(nn.Module):
    """Returns a headless classifier's logits, or else the pooled or mean state."""

    def __init__(self, model: Any, resized: bool) -> None:
        super().__init__()
        self.model = model
        takes = inspect.signature(model.base_model.forward).parameters
        stretches = resized and "interpolate_pos_encoding" in takes
        self.options = {"interpolate_pos_encoding": True} if stretches else {}

    def forward(self, x: Tensor) -> Tensor:
        result = self.model(pixel_values=x, return_dict=True, **self.options)
        for name in ("logits", "pooler_output"):
            if result.get(name) is not None:
                return result[name].flatten(1)
        return result.last_hidden_state.mean(1)


class _Embedder(_Encoder):
    """Returns an image's direction in the space shared with texts, with entries of variance 1."""

    def forward(self, x: Tensor) -> Tensor:
        embedding = self.model.get_image_features(x, **self.options).pooler_output
        return F.normalize(embedding.float(), dim=1) * embedding.shape[1] ** 0.5


def _pairs_with_text(config: Any) -> bool:
    from transformers import MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING

    return type(config) in MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING


def _without_text(model: nn.Module) -> nn.Module:
    for name in ("text_model", "text_projection", "logit_scale", "logit_bias"):
        if hasattr(model, name):
            delattr(model, name)
    return model


def _start_from_names(head: nn.Module, settings: "Transformers", task: Task) -> None:
    """Make the head give the model's own zero-shot logits, if it has a text encoder."""
    arch = settings.arch
    prompts = [settings.prompt.replace("{}", name.replace("_", " ")) for name in task.class_names]

    def build(folder: Path) -> None:
        config = hub.load_config(arch)
        how = "used for a zero-shot head (see model.zero_shot)"
        with torch.random.fork_rng([]), torch.no_grad(), hub.explained(arch, "text encoder", how):
            state = _zero_shot_head(arch, config, prompts) if _pairs_with_text(config) else {}
        safetensors.torch.save_file(state, folder / "head.safetensors")

    key = f"zero-shot-{digest(hub.weights_key(arch, True), prompts)}"
    state = read_cached(key, build, lambda f: safetensors.torch.load_file(f / "head.safetensors"))
    if state and task.outputs == 1:  # one logit for two classes
        state = {name: values[1:] - values[:1] for name, values in state.items()}
    for name, values in state.items():  # a sample of a benchmark may lack its last classes
        head.get_parameter(name).data[: len(values)] = values


def _zero_shot_head(arch: str, config: Any, prompts: list[str]) -> dict[str, Tensor]:
    from transformers import AutoModel

    model = hub.load_model(AutoModel, arch, config, pretrained=True).eval()
    tokenizer, length = hub.load_tokenizer(arch), config.text_config.max_position_embeddings
    embeddings = []
    for start in range(0, len(prompts), _PROMPTS_PER_PASS):
        # SigLIP reads the last position, so it must be padded as it was in training.
        tokens = tokenizer(
            prompts[start : start + _PROMPTS_PER_PASS],
            padding="max_length",
            truncation=True,
            max_length=length,
            return_tensors="pt",
        )
        tokens.pop("token_type_ids", None)
        embeddings.append(model.get_text_features(**tokens).pooler_output)
    directions = F.normalize(torch.cat(embeddings), dim=1)
    weight = directions * model.logit_scale.exp() / directions.shape[1] ** 0.5
    return {"weight": weight, "bias": torch.zeros(len(prompts))}
