"""Was the study repeated enough, on the same data and software, and does it match its benchmark?"""

import json

import numpy as np

from oodbench.analysis.labels import count, describe, groups, some
from oodbench.analysis.published import beside_published
from oodbench.analysis.soundness.evidence import Evidence, Judgement, skipped
from oodbench.analysis.verdict.decision import MIN_SEEDS

PUBLISHED_MARGIN = 0.02  # accuracy, or three standard errors if that is more


def seeds(evidence: Evidence) -> Judgement:
    found = evidence.winners.groupby("cell_id").ood_score.count()
    found = found.reindex(evidence.results.cells.index, fill_value=0)
    few = found[found < MIN_SEEDS]
    flaws = [f"{evidence.names[cell]} has {count(n, 'seed')}" for cell, n in few.items()]
    if len(few) == len(found) and few.nunique() == 1:
        flaws = [f"Every cell has {count(few.iloc[0], 'seed')}"]
    return Judgement(
        flaws,
        f"Every cell has at least {found.min()} seeds.",
        f"Use at least {MIN_SEEDS} seeds, and five to detect a difference: add them to `seeds`, "
        "or set compare.max_seeds, and run the study again.",
    )


def fingerprints(evidence: Evidence) -> Judgement:
    trials = evidence.results.trials.dropna(subset="fingerprint")
    if trials.empty:
        return skipped("The study records no data fingerprints.")
    # A grid over a dataset's own settings gives other data on purpose.
    keys = ["dataset", "test_domain", "seed", "data_point"]
    found = trials.groupby(keys, sort=False).fingerprint.nunique()
    return Judgement(
        [
            f"{describe(row, keys[:2])}, seed {row.seed}: {row.fingerprint} different fingerprints"
            for _, row in found[found > 1].reset_index().iterrows()
        ],
        "Trials that are compared saw the same data.",
        "The data changed during the study. Verify it with `oodbench data check`, and run the "
        "study into a new folder.",
    )


def versions(evidence: Evidence) -> Judgement:
    seen: dict[str, set[str]] = {}
    for text in evidence.results.trials.versions.dropna().unique():
        for package, version in (json.loads(text) or {}).items():
            seen.setdefault(package, set()).add(str(version))
    if not seen:
        return skipped("The study records no software versions.")
    return Judgement(
        [f"{name} is {' and '.join(sorted(v))}" for name, v in seen.items() if len(v) > 1],
        f"All trials ran on one version of {', '.join(seen)}.",
        "Results can move between versions. Run the study into a new folder with one installation.",
    )


def mixed_hardware(evidence: Evidence) -> Judgement:
    trials = evidence.results.trials
    trials = trials[trials.status == "done"]
    if trials.device.isna().all() and trials.precision.isna().all():
        return skipped("The study records no devices.")
    flaws = [
        f"{evidence.names[cell]} mixes the {what}s {' and '.join(sorted(seen))}"
        for what in ("device", "precision")
        for cell, seen in trials[what].dropna().groupby(trials.cell_id, sort=False).unique().items()
        if len(seen) > 1
    ]
    return Judgement(
        flaws,
        "Each cell ran on one kind of device, at one precision.",
        "Rounding differs between them, so the cell may not repeat. For a result to publish, run "
        "the study into a new folder on one kind of device.",
    )


def data_sizes(evidence: Evidence) -> Judgement:
    splits = evidence.results.splits.dropna(subset=["size", "published"])
    if splits.empty:
        return skipped("No split has a published size.")
    splits = splits.assign(dataset=splits.cell_id.map(evidence.results.cells.dataset))
    wrong = splits[splits["size"] != splits.published]
    return Judgement(
        [
            "{dataset}: {split} has {size:,} examples, not the published {published:,}".format(
                **row
            )
            for row, _ in groups(wrong, ["dataset", "split", "size", "published"])
        ],
        "Every split has its published size.",
        "This is not the whole benchmark, so do not set it beside published results. Verify the "
        "copy with `oodbench data check`.",
    )


def published(evidence: Evidence) -> Judgement:
    table = beside_published(evidence.results)
    if table.empty:
        return skipped("No cell matches a published DomainBed result that oodbench knows.")
    table["text"] = [
        f"{evidence.names[row.cell_id]}: {100 * row.ood_score:.1f} by its rule, against "
        f"DomainBed's {100 * row.published:.1f} ± {100 * row.published_se:.1f}"
        + (f" ({row.unlike})" if row.unlike else "")
        for row in table.itertuples()
    ]
    alike = table[table.unlike == ""]
    if alike.empty:
        return skipped(f"Not like for like, so not judged. {some(table.text)}.")
    margin = np.maximum(PUBLISHED_MARGIN, 3 * np.hypot(alike.ood_se.fillna(0), alike.published_se))
    return Judgement(
        alike.text[(alike.ood_score - alike.published).abs() > margin].tolist(),
        f"{some(alike.text)}.",
        "Find the cause before comparing methods. If lower, look at the data, the model and the "
        "ranges; if higher, for test data in training.",
    )
