"""The shape that every model has."""

from typing import Any

from torch import Tensor, nn

State = dict[str, Tensor]


class Network(nn.Module):
    """`features` maps inputs to [rows, width], and `head` maps those to [rows, outputs].

    Under AMP only `features` runs in low precision. Its result, and all that follows, is fp32.
    """

    def __init__(self, features: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.features = features
        self.head = head

    def forward(self, x: Any) -> Tensor:
        return self.head(self.features(x))
