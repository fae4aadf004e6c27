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
        outcome = check(evidence)
        verdict = "fail" if outcome.flaws else "pass" if outcome.applies else "skip"
        rows.append(
            {
                "check": name,
                "verdict": verdict,
                "evidence": f"{some(outcome.flaws)}." if outcome.flaws else outcome.otherwise,
                "advice": outcome.advice if outcome.flaws else "",
                "findings": list(outcome.flaws),
            }
        )
    return pd.DataFrame(rows)
