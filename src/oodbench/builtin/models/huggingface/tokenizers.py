"""A model's tokenizer, mended where the two were saved apart and do not fit."""

import itertools
import json
from dataclasses import astuple, dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from oodbench.api import UserError
from oodbench.api.files import digest, read_cached
from oodbench.api.text import Padding, Text, Texts, Tokens
from oodbench.builtin.models.huggingface import hub

_LIKE_ROBERTA = ("camembert", "data2vec-text", "longformer", "mpnet")


def text_config(arch: str, outputs: int = 1) -> Any:
    """Return the model's configuration, with padding and end tokens that it can embed."""
    config = hub.load_config(arch)
    text = config.get_text_config()  # a part of it, if the model also takes images
    if not getattr(text, "vocab_size", None):
        raise UserError(f'"{arch}" does not read text, and this dataset has text inputs.')
    config.num_labels, config.use_cache, text.use_cache = outputs, False, False

    def usable(*tokens: Any) -> int | None:
        return next((t for t in tokens if isinstance(t, int) and 0 <= t < text.vocab_size), None)

    if usable(getattr(text, "pad_token_id", None)) is None:  # as in GPT-2
        tokenizer = hub.load_tokenizer(arch)
        ends = () if config.is_encoder_decoder else (tokenizer.eos_token_id,)
        text.pad_token_id = usable(tokenizer.pad_token_id, *ends, 0)
    config.pad_token_id = text.pad_token_id
    if config.is_encoder_decoder and usable(getattr(config, "eos_token_id", None)) is None:
        tokenizer = hub.load_tokenizer(arch)
        config.eos_token_id = usable(tokenizer.eos_token_id, tokenizer.sep_token_id)
        if config.eos_token_id is None:
            raise UserError(
                f'"{arch}" classifies a text at its end token, and names none. '
                "Set eos_token_id in its config.json."
            )
    return config


def tokenised(texts: Texts, arch: str, max_tokens: int) -> Tokens:
    """Return the texts' tokens. Once those are cached, the library is not even imported."""
    tokeniser = cache(partial(Tokeniser.of, arch, max_tokens))

    def describe(folder: Path) -> None:
        one = tokeniser()
        key = digest(hub.tokenizer_key(one.tokenizer), one.limit, version("tokenizers"))
        (folder / "tokenizer.json").write_text(json.dumps([key, *astuple(one.padding)]))

    key, *padding = read_cached(
        f"tokenizer-{digest(hub.weights_key(arch, False), max_tokens, version('tokenizers'))}",
        describe,
        lambda folder: json.loads((folder / "tokenizer.json").read_text()),
    )
    return Tokens(texts, lambda chunk: tokeniser().tokenise(chunk), key, Padding(*padding))


@dataclass(frozen=True)
class Tokeniser:
    arch: str
    config: Any
    tokenizer: Any
    limit: int
    """The most tokens in a row."""
    padding: Padding

    @classmethod
    def of(cls, arch: str, max_tokens: int) -> Self:
        config = text_config(arch)
        tokenizer = _with_end_token(hub.load_tokenizer(arch), config)
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        if "roberta" in config.model_type or config.model_type in _LIKE_ROBERTA:
            positions -= config.pad_token_id + 1  # their positions count from there
        limit = min(n for n in (max_tokens, tokenizer.model_max_length, positions) if n > 0)
        # XLNet's kind reads the last position, whatever is there.
        left = getattr(config, "summary_type", "") == "last"
        return cls(arch, config, tokenizer, limit, Padding(config.pad_token_id, left))

    def save(self, folder: Path) -> None:
        """Save a tokenizer that cuts and pads as this one does."""
        tokenizer = self.tokenizer
        tokenizer.model_max_length = self.limit
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.padding.token)
        tokenizer.padding_side = "left" if self.padding.left else "right"
        # `save_pretrained` writes the side only if the tokenizer was made with one.
        tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side
        tokenizer.save_pretrained(folder)

    def tokenise(self, chunk: list[Text]) -> list[list[int]]:
        config = self.config
        texts = self.tokenizer(
            *([chunk] if isinstance(chunk[0], str) else map(list, zip(*chunk, strict=True))),
            truncation=True,
            max_length=self.limit,
            return_special_tokens_mask=config.is_encoder_decoder,
        )
        rows = texts["input_ids"]
        if (last := max(max(row, default=0) for row in rows)) >= self._embeddings:
            raise UserError(
                f'The tokenizer of "{self.arch}" has the token '
                f"{self.tokenizer.convert_ids_to_tokens(last)!r}, number {last:,}, and the model "
                f"only {self._embeddings:,} embeddings. Save the model again after "
                "`resize_token_embeddings`, or with the tokenizer that it was trained with."
            )
        if not config.is_encoder_decoder:
            return rows
        # T5 reads "</s>" in a text as the end, and its classifier fails on two of those.
        return [
            [t for t, added in zip(*text, strict=True) if added or t != config.eos_token_id]
            for text in zip(rows, texts["special_tokens_mask"], strict=True)
        ]

    @property
    def _embeddings(self) -> int:
        return self.config.get_text_config().vocab_size


def separator(arch: str, config: Any) -> int | None:
    """Return the token after which the second text of a pair has an embedding of its own."""
    if (getattr(config, "type_vocab_size", 0) or 0) < 2:
        return None
    tokenizer = hub.load_tokenizer(arch)
    return tokenizer.sep_token_id if 1 in tokenizer("a", "b").get("token_type_ids", ()) else None


def _with_end_token(tokenizer: Any, config: Any) -> Any:
    """Make it end each text for a classifier that reads there, and part the texts of a pair."""
    end = config.eos_token_id if config.is_encoder_decoder else tokenizer.eos_token_id
    unended = config.is_encoder_decoder and end not in tokenizer("")["input_ids"]
    unparted = end is not None and tokenizer.num_special_tokens_to_add(pair=True) == 0
    if not (unended or unparted) or not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    sample = tokenizer("a", return_special_tokens_mask=True)
    opening = list(itertools.takewhile(bool, sample["special_tokens_mask"]))
    marks = [
        {"id": name, "ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)}
        for name, ids in (("<start>", sample["input_ids"][: len(opening)]), ("<end>", [end]))
    ]
    backend, tail = tokenizer.backend_tokenizer, ["<end>"] * unended
    backend.post_processor = TemplateProcessing(
        ["<start>", "$A", *tail], ["<start>", "$A", "<end>", "$B", *tail], marks
    )
    # An architecture's own class would put its own template back when it is loaded again.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=tokenizer.model_max_length,
        split_special_tokens=True,
        **tokenizer.special_tokens_map,
    )
