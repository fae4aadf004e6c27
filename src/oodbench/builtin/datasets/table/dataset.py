"""A user's own data, as a table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from oodbench.api import (
    Inputs,
    NewRows,
    Protocol,
    Rows,
    Score,
    Split,
    Task,
    UserError,
    domain_splits,
    suggest,
)
from oodbench.api.images import DOMAINBED, Images, Transform
from oodbench.builtin.datasets.entities import entity_splits
from oodbench.builtin.datasets.fine_tuning import image_protocol, text_protocol
from oodbench.builtin.datasets.groups import with_empty_groups
from oodbench.builtin.datasets.roles import ROLES
from oodbench.builtin.datasets.table.contents import Contents, read_contents
from oodbench.builtin.datasets.table.new_rows import legend_of, read_new_rows
from oodbench.builtin.datasets.table.roles import with_validation
from oodbench.builtin.datasets.table.settings import Modality, TableSettings
from oodbench.builtin.datasets.table.tasks import TableClassification, TableRegression


class Table(TableSettings):
    """Your own data: a CSV, TSV, JSON Lines or Parquet file, or a workbook."""

    def protocol(self) -> Protocol:
        contents = read_contents(self)
        protocol = _protocol(contents.modality, len(contents.targets))
        # Drawing equally from groups would turn ERM into a method against their imbalance.
        if self._by_groups() or self.has_fixed_test():
            return replace(protocol, train={**protocol.train, "balance": False})
        return protocol

    def domains(self) -> Sequence[str]:
        domain = read_contents(self).domain
        return domain.names if domain and not self.has_fixed_test() else ()

    def task(self) -> Task:
        contents = read_contents(self)
        kinds = tuple(column.kind for column in contents.columns)
        side = self.image_size
        shapes = {"images": (3, side, side), "text": (), "numbers": (len(kinds),)}
        task = (TableClassification if contents.classes else TableRegression)(
            shape=shapes[contents.modality],
            outputs=len(contents.classes) or 1,
            class_names=contents.classes,
            groups=contents.groups.names if contents.groups else (),
            kinds=kinds if contents.modality == "numbers" else (),
        )
        metrics = {name: name for name in task.declared()} | {
            "average": task.metric,
            "worst-group": f"worst_group_{task.metric}",
        }
        if self.score not in metrics:
            raise UserError(f'score: there is no "{self.score}". {suggest(self.score, metrics)}')
        # Pooled, so that a domain of a few rows cannot swing a score, nor hide the worst group.
        score = Score(metrics[self.score], pooled=True)
        id_score = Score(pooled=True) if self.score == "worst-group" else score
        return replace(task, val=score, id=id_score, ood=score)

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        contents = read_contents(self)
        domain, groups, family = contents.domain, contents.groups, contents.family
        rows = Rows.of(
            self._inputs(contents),
            contents.targets,
            domain.codes if domain else contents.periods,
            name=contents.names,
            **({"group": groups.codes} if groups else {}),
            **({"entity": family} if self.entity else {}),
        )
        if contents.roles is not None:
            roles = with_validation(contents.roles, family, seed, self.holdout)
            splits: Iterator[Split] = (Split(role, role, rows[roles == role]) for role in ROLES)
        elif family is not None:
            splits = entity_splits(rows, self.domains(), seed, self.holdout, family)
        else:
            splits = domain_splits(rows, self.domains(), seed, self.holdout)
        if self._by_groups():
            splits = (replace(s, rows=s.rows.assign(env=s.rows.columns["group"])) for s in splits)
        return with_empty_groups(splits, groups.names if groups else ())

    def notes(self) -> Sequence[str]:
        return read_contents(self).notes

    def legend(self, raw: Path) -> Mapping[str, Any]:
        contents = read_contents(self)
        return legend_of(contents.columns, contents.classes)

    def read_new(self, path: Path, legend: Mapping[str, Any]) -> Iterator[NewRows]:
        return read_new_rows(self, path, legend)

    def _by_groups(self) -> bool:
        undivided = self.domain is None and self.has_fixed_test()
        return bool(self.groups) and (self.environments == "groups" or undivided)

    def _inputs(self, contents: Contents) -> Inputs:
        if contents.inputs is not None:
            return contents.inputs
        transform = Transform(self.image_size, augment=DOMAINBED if self.augment else None)
        return Images(self.image_root(), contents.names, transform)


def _protocol(modality: Modality, rows: int) -> Protocol:
    """Return defaults that train for longer on a longer table."""
    if modality == "images":
        return image_protocol(batch_size=96)  # one size, as a table may have hundreds of domains
    if modality == "text":
        long = rows >= 2000
        length = {"epochs": 3, "eval_every": "epoch"} if long else {"steps": 201, "eval_every": 50}
        return text_protocol(512, {"batch_size": 16, **length}, 2e-5)
    every = max(100, rows // 250)
    return Protocol(
        model={"name": "tabular"},
        train={
            "steps": 20 * every + 1,
            "eval_every": every,
            "batch_size": 256,
            "balance": False,
            "schedule": "cosine",
        },
        defaults={name: {"lr": 2e-3} for name in ("adam", "adamw")},
    )
