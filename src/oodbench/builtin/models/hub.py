"""Loading `transformers` files from a folder or the Hugging Face hub. No code of theirs is run."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from oodbench.api import UserError
from oodbench.util.errors import one_line
from oodbench.util.files import file_stamp, is_disk_full
from oodbench.util.hashing import digest

T = TypeVar("T")


def load_config(arch: str, **changes: Any) -> Any:
    from transformers import AutoConfig

    return _load(arch, "configuration", lambda **how: AutoConfig.from_pretrained(**how, **changes))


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


def revision(arch: str) -> str:
    """Identify the files behind `arch` without reading them: a commit, or a folder's listing."""
    from huggingface_hub import try_to_load_from_cache

    if (folder := Path(arch)).is_dir():
        return digest([file_stamp(path) for path in sorted(folder.iterdir()) if path.is_file()])
    load_config(arch)
    return digest(arch, Path(str(try_to_load_from_cache(arch, "config.json"))).parent.name)


def load_model(auto: Any, arch: str, config: Any, pretrained: bool) -> Any:
    """Return the fp32 model that the class `auto` has for `config`."""
    if not pretrained:
        with _explained(arch, "architecture"):
            return auto.from_config(config, dtype=torch.float32, trust_remote_code=False)

    def load(**how: Any) -> Any:
        return auto.from_pretrained(
            **how,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # a head for other classes
            output_loading_info=True,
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
        with suppress(UserError), _explained(arch, what), _without_progress_bars():
            return load(**how, local_files_only=True)
        with _explained(arch, what):
            return load(**how)
    with _explained(arch, what), _without_progress_bars():
        return load(**how)


@contextmanager
def _explained(arch: str, what: str) -> Iterator[None]:
    """Turn the library's failures into one message, and silence its notes on a new head."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # a damaged file raises whatever its parser does
        if is_disk_full(error):
            raise
        cause = one_line(error)
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own, which oodbench does not run."
        raise UserError(
            f'The {what} of "{arch}" cannot be loaded: {cause}\n  '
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
