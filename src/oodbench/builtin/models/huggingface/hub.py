"""Loading `transformers` files from a folder or the Hugging Face hub. No code of theirs is run."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from oodbench.api import UserError, one_line
from oodbench.api.files import digest, file_stamp, is_disk_full, read_cached
from oodbench.api.images import fixed_backbone

T = TypeVar("T")


_library_version = cache(lambda: version("transformers"))


def load_config(arch: str) -> Any:
    from transformers import AutoConfig

    config = _load(arch, "configuration", AutoConfig.from_pretrained)
    # A configuration may name kernels on the hub, which the library would fetch and run.
    config._attn_implementation = config._experts_implementation = None
    return config


def load_normalisation(arch: str, config: Any, channels: int) -> tuple[list[float], list[float]]:
    """Return the mean and deviation of each channel: those saved, or else the architecture's."""
    from transformers import IMAGE_PROCESSOR_MAPPING, AutoImageProcessor

    if Path(arch).is_dir() and not any(Path(arch).glob("*processor_config.json")):
        with explained(arch, "image processor"):
            kinds = IMAGE_PROCESSOR_MAPPING[type(config)]
            processor = next(filter(None, kinds.values() if isinstance(kinds, dict) else kinds))()
    else:
        processor = _load(arch, "image processor", AutoImageProcessor.from_pretrained)
    values = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    mean, std = (torch.tensor(v).flatten()[:channels].expand(channels).tolist() for v in values)
    return mean, std


def load_tokenizer(arch: str) -> Any:
    from transformers import AutoTokenizer

    def load(**how: Any) -> Any:
        # "[SEP]" or "</s>" in a user's text is text.
        tokenizer = AutoTokenizer.from_pretrained(**how, split_special_tokens=True)
        # Without its files a tokenizer still loads, and turns every word into "unknown".
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise OSError("it has no vocabulary. Save the tokenizer beside the model.")
        return tokenizer

    return _load(arch, "tokenizer", load)


def tokenizer_key(tokenizer: Any) -> str:
    """Identify a tokenizer by all that it would save."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = sorted(path for path in Path(folder).iterdir() if path.is_file())
        return digest([path.read_bytes() for path in files])


def weights_key(arch: str, pretrained: bool) -> str:
    """Identify the files behind `arch` without reading them: a commit, or a folder's listing."""
    if (folder := Path(arch)).is_dir():
        files = [file_stamp(path) for path in sorted(folder.iterdir()) if path.is_file()]
        return digest(files, pretrained, _library_version())
    if _snapshot(arch) is None:
        load_config(arch)
    return digest(arch, getattr(_snapshot(arch), "name", None), pretrained, _library_version())


def _has_weights(folder: Path) -> bool:
    return any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir())


def _snapshot(arch: str) -> Path | None:
    """Return the folder, named after its commit, in which the hub's client keeps a model."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # no valid name, which loading it explains
        if isinstance(config := try_to_load_from_cache(arch, "config.json"), str):
            return Path(config).parent
    return None


def width(arch: str, pretrained: bool, backbone: Callable[[], nn.Module], example: Any) -> int:
    """Measure a backbone's features on one row, once. No setting gives it for every model."""

    def build(folder: Path) -> None:
        net = fixed_backbone(backbone)
        with explained(arch, "architecture", "run on these inputs"), torch.random.fork_rng([]):
            (folder / "width").write_text(str(net(example).shape[1]))

    key = f"width-{digest(weights_key(arch, pretrained), getattr(example, 'shape', 'text'))}"
    # Also where the width is known, it is the driver that must download the weights.
    if pretrained and (snapshot := _snapshot(arch)) and not _has_weights(snapshot):
        fixed_backbone(backbone)
    return read_cached(key, build, lambda folder: int((folder / "width").read_text()))


def load_model(auto: Any, arch: str, config: Any, pretrained: bool) -> Any:
    """Return the fp32 model that the class `auto` has for `config`."""
    if not pretrained:
        with explained(arch, "architecture"):
            return auto.from_config(config, dtype=torch.float32, trust_remote_code=False)

    def load(**how: Any) -> Any:
        return auto.from_pretrained(
            **how,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # a head for other classes
            output_loading_info=True,
            # Where peft is installed, it otherwise asks the hub whether there are adapters.
            adapter_kwargs={"local_files_only": how.get("local_files_only", False)},
            use_kernels=False,  # on a GPU it would fetch code from the hub, and run it
        )

    model, report = _load(arch, "weights", load)
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    new = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if lost := sorted(key for key in new if key.startswith(body) and "pooler." not in key):
        raise UserError(
            f'The weights of "{arch}" do not fit its configuration: {len(lost)} tensors, such as '
            f"{lost[0]}, would be random. To train from scratch, set pretrained = false."
        )
    return model


def _load(arch: str, what: str, load: Callable[..., T]) -> T:
    """Load what is on this machine. The hub is asked only for what is not, so workers never ask."""
    how = {"pretrained_model_name_or_path": arch, "trust_remote_code": False}
    if not Path(arch).is_dir():
        with suppress(UserError), explained(arch, what), _without_progress_bars():
            return load(**how, local_files_only=True)
        with explained(arch, what):
            return load(**how)
    with explained(arch, what), _without_progress_bars():
        return load(**how)


@contextmanager
def explained(arch: str, what: str, doing: str = "loaded") -> Iterator[None]:
    """Turn the library's failures into one message, and silence its notes on a new head."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # a damaged file raises whatever its parser does
        if isinstance(error, UserError) or is_disk_full(error):
            raise
        cause = one_line(error)
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own, which oodbench does not run."
        raise UserError(
            f'The {what} of "{arch}" cannot be {doing}: {cause}\n  '
            "model.arch is a name on the Hugging Face hub, or a folder from `save_pretrained`."
        ) from None
    finally:
        logging.set_verbosity(level)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
