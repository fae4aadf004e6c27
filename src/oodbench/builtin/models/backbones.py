"""A timm backbone, resolved once into the cache so that building it again needs no network."""

import json
import shutil
from dataclasses import asdict, dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import nn

from oodbench.api import UserError, one_line, suggest
from oodbench.api.files import cached, digest, file_stamp, is_disk_full

_library_version = cache(lambda: version("timm"))


@dataclass(frozen=True)
class Backbone:
    """A network without its classifier, for inputs of one shape."""

    folder: Path
    name: str | None
    """Its name in timm, or None if `folder` holds a `config.json` that describes it."""
    options: dict[str, int]
    pretrained: bool
    width: int
    mean: list[float]
    std: list[float]
    identity: str
    """A hash of all that decides its outputs, pretrained weights included."""

    @classmethod
    def find(cls, arch: str, pretrained: bool, shape: tuple[int, ...]) -> Self:
        files = sorted(Path(arch).iterdir()) if Path(arch).is_absolute() else []
        listing = [file_stamp(file) for file in files]
        key = digest(arch, listing, pretrained, shape, _library_version())
        folder = cached(f"timm-{key}", partial(_store, arch, pretrained, shape))
        return cls(folder, **json.loads((folder / "backbone.json").read_text()))

    def create(self) -> nn.Module:
        import timm

        net = timm.create_model(self.name or f"local-dir:{self.folder}", **self.options)
        if self.pretrained:
            net.load_state_dict(safetensors.torch.load_file(self.folder / "weights.safetensors"))
        return net


def _store(arch: str, pretrained: bool, shape: tuple[int, ...], folder: Path) -> None:
    try:
        # Whether or not the cache was cold, a trial's random state must be the same.
        with torch.random.fork_rng([]), torch.no_grad():
            backbone = _resolve(arch, pretrained, shape, folder)
    except Exception as error:  # timm, the hub and each architecture raise their own kinds
        if isinstance(error, UserError) or is_disk_full(error):
            raise
        raise UserError(
            f'"{arch}" cannot be built for {"×".join(map(str, shape))} images: '
            f"{one_line(error)}\n  model.arch is a timm name, a timm model on "
            "the Hugging Face hub, or a folder with its config.json and model.safetensors."
        ) from None
    fields = {key: value for key, value in asdict(backbone).items() if key != "folder"}
    (folder / "backbone.json").write_text(json.dumps(fields))


def _resolve(arch: str, pretrained: bool, shape: tuple[int, ...], folder: Path) -> Backbone:
    import timm

    source, config = _locate(arch)
    if config:
        shutil.copyfile(config, folder / "config.json")
    channels, *sides = shape
    options: dict[str, Any] = {"num_classes": 0, "in_chans": channels}
    recipe = timm.create_model(source, **options).pretrained_cfg
    if recipe.get("fixed_input_size") and list(recipe["input_size"][1:]) != sides:
        options["img_size"] = sides[0] if sides[0] == sides[1] else sides
    net = timm.create_model(source, pretrained=pretrained, **options).eval()
    _, width = net(torch.zeros(1, *shape)).shape
    weights = {k: v.contiguous().clone() for k, v in net.state_dict().items() if pretrained}
    if pretrained:
        (folder / "weights.safetensors").write_bytes(safetensors.torch.save(weights))
    mean, std = (_per_channel(recipe[key], channels) for key in ("mean", "std"))
    described = config.read_text() if config else source
    identity = digest(described, options, mean, std, {k: v.numpy() for k, v in weights.items()})
    name = None if config else source
    return Backbone(folder, name, options, pretrained, width, mean, std, identity)


def _locate(arch: str) -> tuple[str, Path | None]:
    """Return what timm calls a model, and the file that describes it unless timm itself does."""
    import timm

    if Path(arch).is_absolute():
        return f"local-dir:{arch}", Path(arch) / "config.json"
    name = arch.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "@" not in name and timm.is_model(known := name.removeprefix("timm/")):
        return known, None
    if "/" not in name:
        near = suggest(name, timm.list_models() + timm.list_pretrained())
        hint = near if len(near) < 200 else "See `timm.list_models()` for its names."
        raise UserError(f'model.arch: timm has no "{name}", and it is no folder. {hint}')
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    config = hf_hub_download(repository, "config.json", revision=revision or None)
    return f"hf-hub:{name}", Path(config)


def _per_channel(values: list[float], channels: int) -> list[float]:
    return list(values) if len(values) == channels else [sum(values) / len(values)] * channels
