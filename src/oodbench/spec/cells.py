"""A cell: one combination of choices, tuned with its own search."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from oodbench.plugin.settings import Search, Steps
from oodbench.search import Choices, Pruner, Range, SearchSettings, Space, Tuner
from oodbench.spec.fields import Setting
from oodbench.spec.trial import TrialSpec
from oodbench.util.hashing import derive_seed, digest

LABELS = ("dataset", "test_domain", "model", "algorithm", "optimizer")

Params = dict[str, dict[str, Any]]
"""A trial's settings under "dataset", "model", "train", "optimizer" and "algorithm"."""


@dataclass(frozen=True)
class Cell:
    labels: Mapping[str, str]
    """The dataset, test_domain, model, algorithm, optimizer and variant, as reports show them."""
    held_out: tuple[str, ...]
    settings: Mapping[str, Setting]
    """By dotted key, each with one value."""
    search: SearchSettings
    auxiliary: bool = False
    """Whether it serves only the leave-one-out rule."""
    unlabeled: bool = False
    """Whether its algorithm may see inputs of the held-out domain."""

    def __str__(self) -> str:
        return " / ".join(label for label in self.labels.values() if label)

    @cached_property
    def searched(self) -> dict[str, Search]:
        if not self.search.tunes:
            return {}
        return {key: s.search for key, s in self.settings.items() if s.search}

    @cached_property
    def definition(self) -> dict[str, Any]:
        """All that decides this cell's trials. A dataset's place does not: its content does."""
        definition: dict[str, Any] = {"test": list(self.held_out)}
        for key, setting in self.settings.items():
            if search := self.searched.get(key):
                further = {k: v for k, v in self._further(setting).items() if v is not None}
                definition[key] = _describe(search) | further
            elif setting.search and isinstance(cap := setting.search.high, Steps):
                definition[key] = f"{setting.values[0].written}, at most {cap.share} of steps"
            elif setting.grid or not setting.incidental:
                definition[key] = setting.values[0].written
        if self.searched:
            definition |= {f"search.{k}": v for k, v in self.search.definition().items()}
        flags = {"unlabeled": self.unlabeled, "select_before_penalty": self.select_before_penalty}
        return definition | {key: True for key, on in flags.items() if on}

    @property
    def select_before_penalty(self) -> bool:
        return self.search.space == "domainbed"

    @cached_property
    def id(self) -> str:
        # Leaving out defaults keeps ids when a plugin gains a setting.
        chosen = {
            key: value
            for key, value in self.definition.items()
            if key not in self.settings or value != self.settings[key].factory
        }
        return digest({**self.labels, "variant": ""}, chosen)

    @cached_property
    def stage_key(self) -> str:
        """Names the cells that differ only by algorithm, and so can share stages."""
        shared = {k: v for k, v in self.definition.items() if not k.startswith("algorithm.")}
        return digest(self.labels["dataset"], shared)

    @cached_property
    def data_id(self) -> str:
        """Names the cells that must all read the same data."""
        own = {k: v for k, v in self.definition.items() if k.startswith("dataset.")}
        chosen = {key: value for key, value in own.items() if value != self.settings[key].factory}
        return digest(self.labels["dataset"], chosen)

    def space(self, steps: int) -> Space:
        """Return what the search varies, for trials of at least this many steps."""
        space: Space = {}
        for key, search in self.searched.items():
            setting = self.settings[key]
            further = self._further(setting)
            if search.choices is not None:
                space[key] = Choices(tuple(search.choices), **further)
            elif search.low < (high := _high(search, steps)):
                if isinstance(search.high, Steps) and further["default"] is not None:
                    further["default"] = min(further["default"], high)
                scale = (search.log, setting.integer, search.complement, setting.unit)
                space[key] = Range(search.low, high, *scale, **further)
        return space

    def _further(self, setting: Setting) -> dict[str, Any]:
        """Return where a searched setting starts, and how far it may move."""
        # Each trial of the optimizer study is a draw from its ranges.
        starts = self.search.space != "optimizer-study"
        further = {"default": setting.values[0].used if starts else None}
        if self.search.learns and setting.search and setting.search.choices is None:
            further |= {"floor": setting.floor, "ceiling": setting.ceiling}
        return further

    def _search_seed(self, seed: int) -> int:
        """Give each cell its own luck, unless the search ignores results.

        Then one optimizer's cells share draws, which leave-one-out and shared stages need.
        """
        keys = LABELS if self.search.learns else ("optimizer",)
        return derive_seed(seed, [self.labels.get(key) for key in keys]) % 2**31

    def start_search(self, space: Space, seed: int) -> Tuner:
        return self.search.start(space, self._search_seed(seed))

    def start_pruning(self, space: Space, seed: int) -> Pruner:
        return self.search.start_pruning(space, self._search_seed(seed))

    def params(self, values: Mapping[str, Any] | None = None, steps: int | None = None) -> Params:
        """Return a trial's settings: the search's `values`, and defaults for the rest."""
        flat = {key: setting.values[0].used for key, setting in self.settings.items()}
        for key, setting in self.settings.items():
            if steps and setting.search and isinstance(setting.search.high, Steps):
                flat[key] = min(flat[key], _high(setting.search, steps))
        return nested(flat | dict(values or {}))

    def trial(
        self, values: Mapping[str, Any] | None = None, seed: int = 0, steps: int | None = None
    ) -> TrialSpec:
        return TrialSpec.from_params(
            self.params(values, steps),
            held_out=self.held_out,
            seed=seed,
            select_before_penalty=self.select_before_penalty,
            unlabeled=self.unlabeled,
        )

    @property
    def grid(self) -> dict[str, Any]:
        """The value that each setting with a grid has in this cell."""
        return {key: s.values[0].written for key, s in self.settings.items() if s.grid}

    def trial_id(self, seed: int, number: int, values: Mapping[str, Any]) -> str:
        return digest(self.id, seed, number, values)


def nested(flat: Mapping[str, Any]) -> Params:
    """Turn dotted keys into tables within tables."""
    params: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        node = params
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return params


def _high(search: Search, steps: int) -> float:
    return int(search.high.share * steps) if isinstance(search.high, Steps) else search.high


def _describe(search: Search) -> dict[str, Any]:
    if search.choices is not None:
        return {"choices": list(search.choices)}
    high = f"{search.high.share} of steps" if isinstance(search.high, Steps) else search.high
    scale = {"complement": True} if search.complement else {"log": search.log}
    return {"low": search.low, "high": high} | scale
