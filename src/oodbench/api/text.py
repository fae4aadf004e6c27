"""What a dataset of texts, or a model that reads them, needs."""

from oodbench.data.frozen import fixed_backbone, frozen_features
from oodbench.data.text.texts import Text, Texts
from oodbench.data.text.tokens import Padding, TokenBatch, Tokens

__all__ = ["Padding", "Text", "Texts", "TokenBatch", "Tokens", "fixed_backbone", "frozen_features"]
