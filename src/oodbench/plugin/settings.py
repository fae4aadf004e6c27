"""How plugins declare settings: each default, bound and search range is written once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict

Regime = Literal["scratch", "frozen", "fine-tuning"]
"""What a model trains: new weights, a new head on fixed features, or pretrained weights."""
NamedSpace = Literal["domainbed", "optimizer-study"]
"""A published protocol's ranges, which `search.space` asks for."""

SMALL_IMAGES = ("rotated-mnist", "colored-mnist", "rotated-digits", "colored-digits")
"""The datasets to which DomainBed's ranges for MNIST apply."""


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
    adjusts: ClassVar[Mapping[str, Sequence["Under"]]] = {}
    """What an algorithm changes of `train` and the optimizer: `{"optimizer.lr": [Under(...)]}`."""

    @classmethod
    def named(cls, name: str, **settings: Any) -> Self:
        """Make an installed plugin of this kind: `Optimizer.named("adam", lr=0.01)`."""
        from oodbench.plugin import registry

        return registry.build(cls.kind, {"name": name, **settings})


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
    complement: bool = False
    """Put 1 − value on a log scale, as suits a momentum or a decay."""

    def __post_init__(self) -> None:
        if self.complement and (self.log or isinstance(self.high, Steps) or self.high >= 1):
            raise ValueError("Search(..., complement=True) needs a high end below 1, and no `log`")
        if self.log and self.low <= 0:
            raise ValueError(f"Search({self.low}, ..., log=True) needs a low end above 0")
        if not isinstance(self.high, Steps) and self.low > self.high:
            raise ValueError(f"Search({self.low}, {self.high}) needs its low end first")

    def __hash__(self) -> int:
        return hash(repr(self))


class Under:
    """Gives a setting another range or default under some regimes or named spaces.

    `Under("domainbed", search=Search(1, 10_000, log=True), default=500)`. What is left out stays
    as declared, and `search=None` pins the setting. `on` and `but` name the only datasets to which
    it applies, and those to which it does not. Of several that apply, the last one holds.
    `per_domain` multiplies its numbers by the training domains, where the protocol does so.
    "default" stands for any regime, unless the spec names a space.
    """

    def __init__(
        self,
        *when: Regime | NamedSpace | Literal["default"],
        search: Search | EllipsisType | None = ...,
        default: Any = ...,
        on: Collection[str] | None = None,
        but: Collection[str] = (),
        per_domain: bool = False,
    ) -> None:
        known = (*get_args(Regime), *get_args(NamedSpace), "default")
        if not when or any(name not in known for name in when):
            raise ValueError(f"Under(...) starts with one or more of {', '.join(known)}")
        self.when, self.search, self.default = when, search, default
        self.on, self.but, self.per_domain = on, but, per_domain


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
