"""Can a study's conclusion be trusted? One verdict per check, with its evidence and a remedy."""

import pandas as pd

from oodbench.analysis.labels import some
from oodbench.analysis.soundness import design, models, search
from oodbench.analysis.soundness.evidence import Check, Evidence

CHECKS: dict[str, Check] = {
    "coverage": search.coverage,
    "range-edge": search.range_edge,
    "equal-budgets": search.equal_budgets,
    "still-improving": search.still_improving,
    "diverged": models.diverged,
    "chance-level": models.chance_level,
    "constant-predictor": models.constant_predictor,
    "penalty": models.penalty,
    "seeds": design.seeds,
    "fingerprints": design.fingerprints,
    "versions": design.versions,
    "hardware": design.mixed_hardware,
    "data-sizes": design.data_sizes,
    "published": design.published,
}


def soundness(evidence: Evidence) -> pd.DataFrame:
    """Run every check. A verdict is "pass", "fail", or "skip" if the study gives it no material."""
    rows = []
    for name, check in CHECKS.items():
        judgement = check(evidence)
        verdict = "fail" if judgement.flaws else "pass" if judgement.applies else "skip"
        rows.append(
            {
                "check": name,
                "verdict": verdict,
                "evidence": f"{some(judgement.flaws)}." if judgement.flaws else judgement.otherwise,
                "advice": judgement.advice if judgement.flaws else "",
                "findings": list(judgement.flaws),
            }
        )
    return pd.DataFrame(rows)
