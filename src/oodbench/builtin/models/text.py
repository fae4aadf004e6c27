"""Any of the `transformers` library's text architectures, with a new linear head."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from oodbench.api import HubName, Inputs, Model, Network, Task, UserError
from oodbench.builtin.models import hub
from oodbench.data.frozen import fixed_backbone, frozen_features
from oodbench.data.text import Texts
from oodbench.data.text.tokens import Padding, TokenBatch, Tokens
from oodbench.util.hashing import digest

_LIKE_ROBERTA = ("camembert", "data2vec-text", "longformer", "mpnet")


class Transformers(Model):
    """A text model from `transformers`, as the library builds it for sequence classification."""

    arch: HubName = "distilbert/distilbert-base-uncased"
    """A model on the Hugging Face hub, or a folder that holds a model and its tokenizer."""
    pretrained: bool = True
    """Start from its published weights, and not from random ones."""
    frozen: bool = False
    """Train only a linear head, on the last layer's mean over tokens, which is computed once."""
    max_tokens: Annotated[int, Field(ge=4)] = 512
    """Longer texts are cut to this, or to the model's own limit if that is lower."""

    def build(self, task: Task) -> Network:
        if task.modality != "text":
            raise UserError(
                f'"transformers" needs text, and this dataset has {task.modality} inputs.'
            )
        if self.frozen:
            with torch.random.fork_rng([]):
                width = _frozen_width(self)
            return Network(nn.Identity(), nn.Linear(width, task.outputs))
        from transformers import AutoModelForSequenceClassification as Auto

        model = hub.load_model(Auto, self.arch, self._config(task.outputs), self.pretrained)
        head = _take_head(model, task.outputs)
        return Network(_Pooled(model), head).train()

    def encode(self, inputs: Inputs) -> Inputs:
        if not isinstance(inputs, Texts):
            raise UserError('"transformers" needs a dataset whose inputs are `Texts`.')
        tokens = self._tokens(inputs)
        if not self.frozen:
            return tokens
        key = digest(hub.revision(self.arch), self.pretrained)
        return frozen_features(tokens, self._backbone, key)

    def portable(
        self, net: Network, inputs: Inputs, folder: Path
    ) -> tuple[nn.Module, tuple[Tensor, ...]]:
        tokenizer, limit, padding = self._tokenizer(self._config())
        tokenizer.model_max_length = limit
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding.token)
        tokenizer.padding_side = "left" if padding.left else "right"
        # `save_pretrained` writes the side only if the tokenizer was made with one.
        tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side
        tokenizer.save_pretrained(folder / "tokenizer")
        batch = tokenizer(["a", "a b c"], padding=True, return_tensors="pt")
        pooled = fixed_backbone(self._backbone) if self.frozen else net.features
        return _FromTokens(pooled, net.head), (batch["input_ids"], batch["attention_mask"])

    def _tokenizer(self, config: Any) -> tuple[Any, int, Padding]:
        """Return the tokenizer, the most tokens in a text, and how to pad."""
        tokenizer = hub.load_tokenizer(self.arch)
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        if "roberta" in config.model_type or config.model_type in _LIKE_ROBERTA:
            positions -= config.pad_token_id + 1  # their positions count from there
        limit = min(n for n in (self.max_tokens, tokenizer.model_max_length, positions) if n > 0)
        # XLNet's kind reads the last position, whatever is there.
        left = getattr(config, "summary_type", "") == "last"
        return tokenizer, limit, Padding(config.pad_token_id, left)

    def _tokens(self, texts: Texts) -> Tokens:
        config = self._config()
        tokenizer, limit, padding = self._tokenizer(config)

        def tokenise(chunk: list[str]) -> list[list[int]]:
            texts = tokenizer(
                chunk,
                truncation=True,
                max_length=limit,
                return_special_tokens_mask=config.is_encoder_decoder,
            )
            if not config.is_encoder_decoder:
                return texts["input_ids"]
            # T5 reads "</s>" in a text as the end, and its classifier fails on two of those.
            return [
                [t for t, added in zip(*text, strict=True) if added or t != config.eos_token_id]
                for text in zip(texts["input_ids"], texts["special_tokens_mask"], strict=True)
            ]

        return Tokens(texts, tokenise, digest(hub.tokenizer_key(tokenizer), limit), padding)

    def _config(self, outputs: int = 1) -> Any:
        config = hub.load_config(self.arch)
        text = config.get_text_config()  # a part of it, if the model also takes images
        config.num_labels, config.use_cache, text.use_cache = outputs, False, False
        if getattr(text, "pad_token_id", None) is None:  # as in GPT-2
            tokenizer = hub.load_tokenizer(self.arch)
            known = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
            text.pad_token_id = next(token for token in known if token is not None)
        config.pad_token_id = text.pad_token_id
        return config

    def _backbone(self) -> nn.Module:
        from transformers import AutoModel

        model = hub.load_model(AutoModel, self.arch, self._config(), self.pretrained)
        return _Averaged(model.get_encoder() if model.config.is_encoder_decoder else model)


class _Pooled(nn.Module):
    """Runs a sequence classifier that has lost its last layer, so that its logits are features."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, batch: TokenBatch) -> Tensor:
        parts = [self.run(ids, mask) for ids, mask in batch.passes]
        return torch.cat(parts).index_select(0, batch.positions)

    def run(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.backbone(input_ids=ids, attention_mask=mask, return_dict=True).logits


class _Averaged(_Pooled):
    def run(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self.backbone(input_ids=ids, attention_mask=mask, return_dict=True)[0]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class _FromTokens(nn.Module):
    """The whole network on one padded batch."""

    def __init__(self, pooled: Any, head: nn.Module) -> None:
        super().__init__()
        self.pooled, self.head = pooled, head

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.head(self.pooled.run(input_ids, attention_mask))


def _take_head(model: nn.Module, outputs: int) -> nn.Linear:
    """Remove the model's last linear layer, and return a new one of its shape."""
    name, old = [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == outputs
    ][-1]
    model.set_submodule(name, nn.Identity())
    head = nn.Linear(old.in_features, outputs)
    nn.init.normal_(head.weight, std=0.02)  # as BERT's family does
    nn.init.zeros_(head.bias)
    return head


@lru_cache(maxsize=8)
def _frozen_width(model: Transformers) -> int:
    """Measure it on one text, as no entry of the configuration gives it for every architecture."""
    return model.encode(Texts(["text"])).read(np.arange(1)).shape[1]
