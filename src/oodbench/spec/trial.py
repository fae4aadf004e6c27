"""All that decides one trial's result, given the data and the code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from oodbench.plugin import registry
from oodbench.plugin.protocol import Train


@dataclass(frozen=True)
class PluginSpec:
    """A plugin by name and settings, from which any process can build it."""

    kind: str
    entry: Mapping[str, Any]
    """`{"name": ..., **settings}`, as a spec would write it."""

    def __hash__(self) -> int:
        return hash((self.kind, json.dumps(self.entry, sort_keys=True)))

    @property
    def name(self) -> str:
        return self.entry["name"]

    def load(self) -> type[Any]:
        return registry.load(self.kind, self.name)

    def build(self) -> Any:
        return registry.build(self.kind, self.entry)


@dataclass(frozen=True)
class TrialSpec:
    dataset: PluginSpec
    model: PluginSpec
    optimizer: PluginSpec
    algorithm: PluginSpec
    train: Train
    held_out: tuple[str, ...] = ()
    seed: int = 0
    select_before_penalty: bool = False
    """Whether a checkpoint from before a method's penalty may be selected, as in DomainBed."""
    unlabeled: bool = False
    """Whether the algorithm may see inputs of the held-out domain that no score counts."""
    reshaped: bool = False
    """Whether its search varies the model or the batch, so that each trial would compile anew."""

    @classmethod
    def from_params(cls, params: Mapping[str, Any], **others: Any) -> Self:
        """Read the form that the `params` column of `trials` holds."""
        plugins: dict[str, Any] = {kind: PluginSpec(kind, params[kind]) for kind in registry.KINDS}
        return cls(**plugins, train=Train(**params["train"]), **others)

    @property
    def plugins(self) -> tuple[PluginSpec, ...]:
        return self.dataset, self.model, self.optimizer, self.algorithm

    def to_params(self) -> dict[str, Any]:
        entries = {plugin.kind: dict(plugin.entry) for plugin in self.plugins}
        return entries | {"train": self.train.model_dump(mode="json")}
