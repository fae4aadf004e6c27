"""WILDS's two text benchmarks (Koh et al., 2021), read from its own folders."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray
from torch import Tensor

from oodbench.api import (
    Classification,
    Dataset,
    Protocol,
    Role,
    Rows,
    Score,
    Source,
    Split,
    Task,
    group_quantile,
)
from oodbench.builtin.datasets.fine_tuning import text_protocol
from oodbench.builtin.datasets.groups import WORST_GROUP, GroupedClassification, with_empty_groups
from oodbench.builtin.datasets.wilds import copies
from oodbench.builtin.datasets.wilds import files as wilds_files
from oodbench.builtin.datasets.wilds.files import IDENTITIES
from oodbench.builtin.datasets.wilds.release import wilds_source

_TENTH_PERCENTILE = Score("10th_percentile_accuracy")
_TOXICITY = ("non-toxic", "toxic")
_GROUPS = {
    f"{identity},{label}": (identity, toxic)
    for identity in IDENTITIES
    for toxic, label in enumerate(_TOXICITY)
}


class _WildsText(Dataset):
    source: ClassVar[Source]
    splits: ClassVar[dict[str, tuple[Role, int]]]
    """Each split's role and published size, in the order of WILDS's numbers for them."""
    max_tokens: ClassVar[int]
    loop: ClassVar[dict[str, Any]]

    @abstractmethod
    def read(self, folder: Path) -> tuple[Rows, NDArray]:
        """Return all rows, and the number of each one's split."""

    def sources(self) -> Sequence[Source]:
        return [self.source]

    def protocol(self) -> Protocol:
        train = self.loop | {"eval_every": "epoch"}
        return text_protocol(self.max_tokens, train, 1e-5, irm={"weight": 1.0, "anneal": 500})

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        self.source.ensure(raw)
        rows, split = self.read(raw / self.source.folder)
        for number, (name, (role, published)) in enumerate(self.splits.items()):
            yield Split(name, role, rows[split == number], published=published)


@dataclass(frozen=True, kw_only=True)
class _ByUser(Classification):
    def metrics(self, outputs: Tensor, rows: Rows) -> dict[str, float]:
        tenth = group_quantile(self.scores(outputs, rows), rows.columns["user"], 0.1)
        return super().metrics(outputs, rows) | {"10th_percentile_accuracy": tenth}


class Amazon(_WildsText):
    """Star ratings from the reviews of unseen users, scored by the 10th-percentile user.

    The reviews are those of Ni, Li and McAuley (2019). Each user is an environment.
    """

    source: ClassVar[Source] = wilds_source(
        "amazon",
        "amazon_v2.1",
        "0xe3ed909786d34ee79d430d065582aa29",
        ("reviews.csv", "splits/user.csv"),
        1_989_805_589,
    )
    splits: ClassVar[dict[str, tuple[Role, int]]] = {
        "train": ("train", 245_502),
        "val": ("val", 100_050),
        "id_val": ("extra", 46_950),
        "test": ("test", 100_050),
        "id_test": ("extra", 46_950),
    }
    max_tokens: ClassVar[int] = 512
    loop: ClassVar[dict[str, Any]] = {"batch_size": 8, "epochs": 3, "envs_per_batch": 2}

    def task(self) -> Task:
        return _ByUser(
            shape=(),
            outputs=5,
            class_names=tuple("12345"),
            val=_TENTH_PERCENTILE,
            ood=_TENTH_PERCENTILE,
        )

    def read(self, folder: Path) -> tuple[Rows, NDArray]:
        texts, facts = wilds_files.amazon(folder)
        user = facts["user"]
        rows = Rows.of(texts, facts["stars"] - 1, user, user=user, name=facts["position"])
        return rows, facts["split"]


class CivilComments(_WildsText):
    """Toxicity of comments, scored by the worst of 16 overlapping groups of identity and label.

    The comments are those of Borkan et al. (2019). The environments are the four combinations of
    the label and whether a comment mentions the identity `black`.
    """

    source: ClassVar[Source] = wilds_source(
        "civilcomments",
        "civilcomments_v1.0",
        "0x8cd3de0634154aeaad2ee6eb96723c6e",
        ("all_data_with_identities.csv",),
        90_644_480,
        copies=("hf://datasets/pietrolesci/civilcomments-wilds",),
        from_tables=copies.civilcomments,
    )
    splits: ClassVar[dict[str, tuple[Role, int]]] = {
        "train": ("train", 269_038),
        "val": ("val", 45_180),
        "test": ("test", 133_782),
    }
    max_tokens: ClassVar[int] = 300
    loop: ClassVar[dict[str, Any]] = {"batch_size": 16, "epochs": 5, "envs_per_batch": 1}

    def task(self) -> Task:
        return GroupedClassification(
            shape=(),
            outputs=2,
            class_names=_TOXICITY,
            groups=tuple(_GROUPS),
            val=WORST_GROUP,
            ood=WORST_GROUP,
        )

    def read(self, folder: Path) -> tuple[Rows, NDArray]:
        texts, facts = wilds_files.civilcomments(folder)
        toxic = facts["toxicity"]
        groups = {name: facts[who] & (toxic == label) for name, (who, label) in _GROUPS.items()}
        rows = Rows.of(texts, toxic, facts["black"] + 2 * toxic, name=facts["position"], **groups)
        return rows, facts["split"]

    def prepare(self, raw: Path, seed: int) -> Iterator[Split]:
        return with_empty_groups(super().prepare(raw, seed), tuple(_GROUPS))
