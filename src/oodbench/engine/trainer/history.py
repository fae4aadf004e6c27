"""What a stage has produced so far, and which of its checkpoints is selected."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from oodbench.api import Network, State
from oodbench.engine.trainer.evaluation import Evaluator, Measurement
from oodbench.store.predictions import Predictions
from oodbench.store.records import Checkpoint, Scores


@dataclass
class History:
    checkpoints: list[Checkpoint] = field(default_factory=list)
    last: State = field(default_factory=dict)
    selected: State = field(default_factory=dict)
    """Weights of the earliest checkpoint with the best validation score, or else of the last."""
    predictions: Predictions | None = None
    """Of the selected checkpoint."""
    val_score: float | None = None
    penalty_from: int | None = None
    """The objective's, once it was set up."""
    backward_passes: int = 0
    micro_batch: int | None = None
    """Rows a pass, if memory forced fewer than the settings ask for."""

    def add(
        self, step: int, found: Measurement, net: Network, by: Evaluator, eligible: bool = True
    ) -> Checkpoint:
        """Keep a checkpoint. Its stage is named by each trial that takes it up."""
        self.checkpoints.append(Checkpoint("", step, found.metrics, found.scores))
        self.last = {key: v.to("cpu", copy=True) for key, v in net.state_dict().items()}
        score, best, metric = found.scores.val_score, self.val_score, by.scoring.val.metric
        if eligible and (best is None or (score is not None and metric.prefers(score, best))):
            self.selected, self.val_score = self.last, score
            self.predictions = by.predictions(found.outputs, step)
        return self.checkpoints[-1]

    def ends_as(self, net: Network) -> bool:
        now, then = net.state_dict(), self.last
        return now.keys() == then.keys() and all(torch.equal(now[k].cpu(), then[k]) for k in now)

    def state_dict(self) -> dict[str, Any]:
        plain = [(c.step, c.metrics, c.scores and asdict(c.scores)) for c in self.checkpoints]
        columns = vars(self.predictions) if self.predictions else {}
        safe = {k: v.tolist() if k == "splits" else torch.tensor(v) for k, v in columns.items()}
        return vars(self) | {"checkpoints": plain, "predictions": safe}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        checkpoints = [Checkpoint("", n, m, Scores(**s)) for n, m, s in state["checkpoints"]]
        columns = {name: np.asarray(values) for name, values in state["predictions"].items()}
        predictions = Predictions(**columns) if columns else None
        return replace(cls(**state), checkpoints=checkpoints, predictions=predictions)
