import pytest
import torch
from conformance import broken
from typer.testing import CliRunner

from oodbench.api import UserError
from oodbench.cli import app
from oodbench.plugin import registry
from oodbench.testing import assert_conforms, check


@pytest.fixture
def install(monkeypatch):
    def add(cls):
        entry = registry.Entry(cls.kind, "suspect", f"{broken.__name__}:{cls.__name__}", "tests")
        monkeypatch.setitem(registry.catalogue().entries[cls.kind], entry.name, entry)
        return entry.name

    return add


@pytest.mark.parametrize(
    ("plugin", "failing", "reason"),
    [
        (broken.Ascent, "learns", "not learnt"),
        (broken.IgnoredSetting, "each setting has an effect", "momentum changes nothing"),
        (broken.Undeclared, "each setting has an effect", "mark it with OnlyWith"),
        (broken.Misdeclared, "each setting has an effect", '"haevy", which is not a setting'),
        (broken.StateOutsideStateDict, "resumes exactly", "state_dict"),
        (broken.StateThatDoesNotLoad, "resumes exactly", "Weights only load failed"),
        (broken.OwnRate, "follows the schedule", "changes nothing"),
        (broken.DetachedPenalty, "each setting has an effect", "weight changes nothing"),
        (broken.UnusedCritic, "trains every parameter", "_Critic.critic.weight"),
        (broken.HiddenCritic, "trains every parameter", "critics[0].weight"),
        (broken.ForgetsTheBiases, "trains every parameter", "net.head.bias"),
        (broken.StepsByHand, "uses the study's optimizer", "the same weights"),
        (broken.OwnLoop, "uses the study's optimizer", "the same weights"),
        (broken.ErmInDisguise, "differs from ERM", "to rounding"),
        (broken.StateOutsideTheNetwork, "exports what it scored", "predicts otherwise"),
        (broken.CounterOutsideBuffers, "resumes exactly", "buffers"),
        (broken.UnseededPenalty, "is deterministic", "one seed"),
        (broken.Untrained, "learns", "not learnt"),
        (broken.Typo, "learns", "broken.py"),
        (broken.GlobalSeed, "is deterministic", "globals"),
        (broken.OneSharedRow, "has disjoint splits", '"train" (train) and "test" (test) share 1'),
        (broken.CopiedRows, "has disjoint splits", "share 20 rows"),
        (broken.UnseededData, "is deterministic", "different data"),
        (broken.UnseededAugmentation, "is deterministic", "augmentation"),
        (broken.MisalignedLabels, "learns", "line up"),
        (broken.LabelsFromOne, "matches its task", "labels from 1 to 2, for 2 classes"),
        (broken.WrongShape, "matches its task", "shape (3,)"),
        (broken.DomainWithoutSplits, "matches its task", 'the domain "north"'),
        (broken.IgnoredVariant, "each setting has an effect", "variant = 'b'"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_fails_its_own_check_and_no_other(install, plugin, failing, reason):
    failures = {f.check: f.detail for f in check(install(plugin)) if f.status == "fail"}

    assert list(failures) == [failing]
    assert reason in failures[failing]


@pytest.mark.parametrize(
    "plugin",
    [
        broken.Conditional,
        broken.Sound,
        broken.Discrete,
        broken.LateCritic,
        broken.NeedsViewsAndUnlabeled,
    ],
)
def test_a_sound_plugin_passes_everything(install, plugin):
    assert {finding.status for finding in check(install(plugin))} == {"pass"}


def test_a_crash_on_one_kind_of_input_is_only_a_warning(install):
    learns, *others = check(install(broken.NumbersOnly))

    assert learns.status == "warn"
    assert "text: AttributeError" in learns.detail
    assert {finding.status for finding in others} == {"pass"}


def test_assert_conforms_names_the_failure(install):
    with pytest.raises(AssertionError, match="fail  has disjoint splits"):
        assert_conforms(install(broken.OneSharedRow))


def test_checking_leaves_no_trace_in_the_process():
    models, is_available = dict(registry.catalogue().entries["model"]), torch.cuda.is_available

    assert_conforms("colored-digits")

    assert registry.catalogue().entries["model"] == models
    assert torch.cuda.is_available is is_available


def test_the_command_prints_findings_and_takes_settings():
    result = CliRunner().invoke(app, ["check", "colored-digits", "--set", "label_noise=0"])

    assert result.exit_code == 0
    assert "pass  has disjoint splits" in result.stdout


def test_the_command_fails_with_the_plugin(install):
    result = CliRunner().invoke(app, ["check", install(broken.CopiedRows)])

    assert "fail  has disjoint splits" in result.stdout
    assert str(result.exception) == '"suspect" failed: has disjoint splits.'


def test_the_command_says_which_settings_it_needs():
    result = CliRunner().invoke(app, ["check", "table", "--set", "path=rows.csv"])

    assert "needs --set target=VALUE." in str(result.exception)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [("adma", {}, 'Did you mean "adam"'), ("irm", {"wieght": 1}, 'Did you mean "weight"')],
)
def test_a_users_mistake_is_not_a_finding(name, settings, message):
    with pytest.raises(UserError, match=message):
        check(name, settings)
