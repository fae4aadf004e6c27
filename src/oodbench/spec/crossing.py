"""Crossing one dataset and model with a spec's algorithms and optimizers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from oodbench.plugin.protocol import Protocol, Train
from oodbench.spec.entries import Group, Resolver, plugin_class
from oodbench.spec.file import Spec
from oodbench.util.errors import UserError, suggest

ENTRY_KEYS = {
    "dataset": ("label", "test", "unlabeled", "model", "train", "optimizers", "algorithms"),
    "model": ("label",),
    "optimizer": ("label", "train"),
    "algorithm": ("label", "train", "optimizers"),
}
"""What each kind of entry holds besides its plugin's settings."""
_YIELDING = {"dataset": ["unlabeled"], "optimizer": ["train"], "algorithm": ["train"]}
"""Those that mean a plugin's own setting, if it has one of that name."""


@dataclass(frozen=True)
class Entry:
    """A table of the spec that names a plugin."""

    kind: str
    table: Any
    where: str

    @property
    def cls(self) -> type[Any]:
        return plugin_class(self.kind, self.table, self.where)

    @property
    def label(self) -> str:
        label = self.get("label", self.table["name"])
        if not isinstance(label, str) or not label:
            raise UserError(f"{self.where}.label must be text.")
        return label

    def get(self, key: str, default: Any) -> Any:
        return self.table.get(key, default) if key in self._keys() else default

    def resolve(self, resolver: Resolver, defaults: Mapping[str, Any] | None = None) -> Group:
        keys = self._keys()
        return _under(self.kind, resolver.plugin(self.kind, self.table, self.where, defaults, keys))

    def _keys(self) -> list[str]:
        taken = self.cls.model_fields.keys() & _YIELDING.get(self.kind, ())
        return [key for key in ENTRY_KEYS[self.kind] if key not in taken]

    def crossed_with(self, others: Sequence["Entry"]) -> list["Entry"]:
        """Keep those that it lists under `optimizers` or `algorithms`, if it has that key."""
        labels, kind = [other.label for other in others], others[0].kind
        where, wanted = f"{self.where}.{kind}s", self.get(f"{kind}s", labels)
        if not isinstance(wanted, list) or not wanted:
            raise UserError(f'{where} must be a list of labels, such as ["{labels[0]}"].')
        for label in wanted:
            if label not in labels:
                hint = suggest(str(label), labels)
                raise UserError(f'{where}: the spec has no {kind} "{label}". {hint}')
        return [other for other, label in zip(others, labels, strict=True) if label in wanted]


@dataclass(frozen=True)
class Method:
    """An algorithm on an optimizer."""

    algorithm: str
    optimizer: str
    settings: Group
    """Theirs, and those of `train`."""


def entries(spec: Spec, kind: str) -> list[Entry]:
    return [Entry(kind, t, f"{kind}s[{i}]") for i, t in enumerate(getattr(spec, f"{kind}s"))]


def methods(spec: Spec, dataset: Entry, protocol: Protocol, resolver: Resolver) -> Iterator[Method]:
    algorithms, optimizers = entries(spec, "algorithm"), entries(spec, "optimizer")
    for entry in (*algorithms, *optimizers):  # also those that this dataset leaves out
        entry.resolve(resolver)
    allowed = dataset.crossed_with(optimizers)
    pairs = [
        (algorithm, optimizer)
        for algorithm in dataset.crossed_with(algorithms)
        for optimizer in algorithm.crossed_with(optimizers)
        if optimizer in allowed
    ]
    if not pairs:
        raise UserError(
            f"{dataset.where}: none of its algorithms crosses with any of its optimizers."
        )
    for algorithm, optimizer in pairs:
        sources = (dataset, optimizer, algorithm)
        settings = _train(_adjusted(resolver, algorithm, "train"), protocol, sources)
        settings |= algorithm.resolve(resolver)
        settings |= optimizer.resolve(_adjusted(resolver, algorithm, "optimizer"))
        yield Method(algorithm.label, optimizer.label, settings)


def _adjusted(resolver: Resolver, algorithm: Entry, part: str) -> Resolver:
    keys = ((key.partition("."), markers) for key, markers in algorithm.cls.adjusts.items())
    return replace(resolver, adjustments={key: m for (owner, _, key), m in keys if owner == part})


def _train(resolver: Resolver, protocol: Protocol, sources: Sequence[Entry]) -> Group:
    """Merge the entries' `train` tables, each over the last, and all over the protocol's."""
    defaults = dict(protocol.train)
    given: dict[str, Any] = {}
    if protocol.batch_per_domain:
        defaults["batch_size"] = protocol.batch_per_domain * resolver.situation.domains
    group: Group = {}
    for entry in sources:
        if not isinstance(table := entry.get("train", {}), dict):
            raise UserError(f"{entry.where}.train must be a table, such as {{ steps = 200 }}.")
        if "epochs" in table:
            defaults.pop("steps", None)
            given.pop("steps", None)
        if table or not group:  # each in turn, so that an error names its own entry
            given |= table
            group = resolver.settings(Train, given, f"{entry.where}.train", "train", defaults)
    return _under("train", group)


def _under(prefix: str, group: Group) -> Group:
    return {f"{prefix}.{key}": setting for key, setting in group.items()}
