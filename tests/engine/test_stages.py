"""A stage's result follows from what was asked for, whatever ran before it or beside it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from engine.test_trials import Interrupted, trial

from oodbench.api import Inputs, Objective, Phase, Risk, Train, UserError
from oodbench.data.inputs import Array
from oodbench.engine.hardware import CPU
from oodbench.engine.trainer.run import Trainer, Workspace
from oodbench.engine.workload import load_workload


def trainer(folder, *overrides, report=lambda event: None, inputs=None):
    spec = trial(folder, *overrides)
    workload = load_workload(spec, folder)
    if inputs:
        workload = replace(workload, train=replace(workload.train, inputs=inputs(workload.train)))
    return Trainer(spec, workload, CPU, Workspace(folder, folder / "stages", report, save_every=0))


def head(run, phase, rows=None):
    return run.train("final", rows or run._data, phase).head.weight.detach()


class Shifted(Array):
    """Every augmentation adds 1 in training."""

    def load(self, index, rng):
        return super().load(index, rng), self.augments and rng is not None

    def finish(self, loaded, device):
        return super().finish(loaded[0], device) + loaded[1]

    def with_augmentation(self, name):
        if self.augments:
            return Inputs.with_augmentation(self, name)
        twin = Shifted(self.values)
        twin.augments = name != "none"
        return twin


def shifting(folder, augment):
    setting = f"datasets.0.train.augment={augment}"
    return trainer(folder, setting, inputs=lambda rows: Shifted(rows.inputs.values))


@pytest.mark.parametrize("setting", [{"average_from": 5}, {"reset_optimizer_at": 5}])
def test_a_risk_with_a_setting_of_its_own_does_not_get_plain_erms_stage(tmp_path, setting):
    first, second = trainer(tmp_path), trainer(tmp_path)
    changed = Risk(second.task)
    vars(changed).update(setting)

    assert not torch.equal(head(first, Phase(Risk(first.task))), head(second, Phase(changed)))


def test_cells_that_augment_differently_share_no_stage(tmp_path):
    runs = [shifting(tmp_path, augment) for augment in ("none", "flip")]

    assert not torch.equal(*(head(run, Phase(Risk(run.task), Train(steps=3))) for run in runs))


@pytest.mark.parametrize(("outer", "inner"), [("none", "flip"), ("flip", "none")])
def test_a_phase_augments_as_its_own_settings_say(tmp_path, outer, inner):
    runs = [shifting(tmp_path / augment, augment) for augment in (outer, inner)]
    train = Train(steps=3, augment=inner)

    assert torch.equal(*(head(run, Phase(Risk(run.task), train)) for run in runs))


class Weighted(Objective):
    def forward(self, net, batch):
        return (self.task.losses(net(batch.x), batch.y) * batch.columns["weight"]).mean()


def test_a_stage_that_follows_from_the_trials_settings_is_not_taken_from_another_cell(tmp_path):
    def fit(steps):
        run = trainer(tmp_path, f"datasets.0.train.steps={steps}")
        rows = run._data.assign(weight=np.arange(len(run._data)) % run.settings.steps)
        return head(run, Phase(Weighted(run.task), Train(steps=3)), rows)

    assert not torch.equal(fit(2), fit(7))


def test_a_stages_network_is_in_one_mode_whether_it_was_trained_or_loaded(tmp_path):
    def modes():
        run = trainer(tmp_path)
        net = run.train("final", run._data, Phase(Risk(run.task), freeze="features"))
        return [module.training for module in net.modules()]

    assert modes() == modes()


class Worsening(Objective):
    def setup(self, net, width):
        self.penalty_from = 25

    def forward(self, net, batch):
        return self.task.losses(net(batch.x), batch.y).mean() * (1 if batch.step < 25 else -1)


def test_a_penalty_that_is_announced_in_setup_limits_selection(tmp_path):
    for _ in ("trained", "loaded"):
        run = trainer(tmp_path, "datasets.0.metric=loss")
        head(run, Phase(Worsening(run.task)))

        [stage] = run._finished
        assert (stage.history.predictions.step, stage.penalty_from) == (30, 25)


class Noting(Risk):
    def forward(self, net, batch):
        self.log(share=np.float64(0.5))
        return super().forward(net, batch)


@pytest.mark.parametrize(("objective", "rate"), [(Noting, 1.0), (Risk, np.float64(0.5))])
def test_numpy_numbers_do_not_stop_a_resume(tmp_path, objective, rate):
    def interrupt(event):
        if event.step == 20:
            raise Interrupted

    def fit(run):
        return head(run, Phase(objective(run.task), rate=rate))

    with pytest.raises(Interrupted):
        fit(trainer(tmp_path, report=interrupt))

    assert torch.equal(fit(trainer(tmp_path)), fit(trainer(tmp_path / "whole")))


class Helped(Objective):
    """Its helpers have the names of methods that the engine calls."""

    uses_envs = False

    def __init__(self, task):
        super().__init__(task)
        self.rates, self.log = [0.1, 0.2], True
        self.setup()

    def setup(self):
        self.register_buffer("seen", torch.zeros(()))

    def check(self, losses):
        assert losses.ndim == 1

    def update(self, losses):
        self.seen += len(losses)

    def forward(self, net, batch):
        self.check(losses := self.task.losses(net(batch.x), batch.y))
        self.update(losses)
        return losses.mean()


def test_a_loss_may_use_the_engines_names_for_things_of_its_own(tmp_path):
    ours, plain = trainer(tmp_path), trainer(tmp_path)

    assert torch.equal(head(ours, Phase(Helped(ours.task))), head(plain, Phase(Risk(plain.task))))


def test_a_rate_for_a_module_that_is_not_being_trained_is_refused(tmp_path):
    run = trainer(tmp_path)
    start, objective = run.new_network(), Noting(run.task)
    objective.rates[start.head] = 10.0

    with pytest.raises(UserError, match=r"rates.*setup"):
        head(run, Phase(objective, start=start))


def test_an_entity_is_not_both_lent_to_the_algorithm_and_scored(tmp_path):
    spec = trial(tmp_path)
    workload = load_workload(spec, tmp_path)
    splits = [
        replace(split, rows=split.rows.assign(entity=np.arange(len(split.rows)) % 8))
        for split in workload.splits
    ]

    left, given = replace(workload, splits=tuple(splits)).hand_over(spec, 0.5)

    scored = {e for s in left.splits if s.role == "val" for e in s.rows.columns["entity"]}
    assert len(scored) == 4
    assert not scored & set(given.validation.columns["entity"])
