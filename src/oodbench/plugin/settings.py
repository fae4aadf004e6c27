"""How plugins declare settings: each default, bound and search range is written once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """An immutable set of named values."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


class Plugin(Settings):
    """A dataset, model, optimizer or algorithm. Its fields are its settings.

    A field whose type is another kind of plugin nests it: `final: Algorithm = IRM()`.
    """

    kind: ClassVar[str]


@dataclass(frozen=True)
class Steps:
    """An upper end of a `Search` that is this share of the trial's training steps."""

    share: float


@dataclass(frozen=True)
class Search:
    """The range, ends included, or the choices that a setting is searched over."""

    low: float = 0.0
    high: float | Steps = 1.0
    log: bool = False
    choices: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if self.log and self.low <= 0:
            raise ValueError(f"Search({self.low}, ..., log=True) needs a low end above 0")
        if not isinstance(self.high, Steps) and self.low > self.high:
            raise ValueError(f"Search({self.low}, {self.high}) needs its low end first")

    def __hash__(self) -> int:
        return hash(repr(self))


class OnlyWith:
    """Marks a setting that matters only beside other values: `OnlyWith(solver="adam")`.

    `...` stands for any value but None: `OnlyWith(domain=...)`.
    """

    def __init__(self, **values: Any) -> None:
        self.values = values


@dataclass(frozen=True)
class NoEffect:
    """Marks a setting that is not meant to change results, such as a number of threads."""

    reason: str


class FolderOrName:
    """Marks text that names a folder beside the spec or, failing that, a hub's entry."""


HubName = Annotated[str, FolderOrName]
