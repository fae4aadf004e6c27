"""The default and range that a setting gets. Published figures are from each protocol's source."""

import pytest
from harness import write_spec

from oodbench.search.space import defaults
from oodbench.spec import load_study

PLUGINS = """
from typing import ClassVar

from oodbench.api import Algorithm, Dataset, Protocol, Search, Under, hookimpl

class Narrow(Dataset):
    def protocol(self):
        return Protocol("mlp", {}, ranges={"adam": {"lr": Search(1e-4, 2e-3, log=True)}})

    def task(self): ...
    def prepare(self, raw, seed): ...

class Fussy(Algorithm):
    adjusts: ClassVar = {
        "train.batch_size": [Under("domainbed", search=None, default=8, per_domain=True)],
        "optimizer.beta1": [Under("domainbed", search=Search(choices=[0.0, 0.5]), default=0.5)],
    }

    def fit(self, run, data): ...

@hookimpl
def oodbench_datasets():
    return {"narrow": __name__ + ":Narrow"}

@hookimpl
def oodbench_algorithms():
    return {"fussy": __name__ + ":Fussy"}
"""
DOMAINBED, STUDY = "search.space=domainbed", "search.space=optimizer-study"


@pytest.fixture
def cell(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)

    def first(dataset, *overrides, optimizer="adam", algorithm="erm"):
        text = f"""
            plugins = ["mine.py"]
            datasets = [{{ name = "{dataset}" }}]
            optimizers = [{{ name = "{optimizer}" }}]
            algorithms = [{{ name = "{algorithm}" }}]
        """
        return load_study(write_spec(tmp_path, text), overrides).cells[0]

    return first


def ends(cell, steps=5001):
    return {
        key: getattr(span, "choices", None) or pytest.approx((span.low, span.high, span.log))
        for key, span in cell.space(steps).items()
    }


def test_sgd_gets_higher_rates_than_adam_and_both_get_lower_ones_to_fine_tune(cell):
    sgd, adam, sgd_tuning, adam_tuning = (
        cell(dataset, optimizer=optimizer).space(100)["optimizer.lr"]
        for dataset in ("rotated-digits", "pacs")
        for optimizer in ("sgd", "adam")
    )

    assert sgd.high >= 1
    assert sgd.low > 10 * adam.low
    assert sgd_tuning.high < sgd.high / 10
    assert adam_tuning.low < adam_tuning.default == 5e-5 < adam_tuning.high <= 1e-3


def test_a_frozen_backbone_gets_the_rates_of_new_weights(cell):
    frozen = cell("pacs", "datasets.0.model.frozen=true", optimizer="sgd")

    assert frozen.space(100) == cell("rotated-digits", optimizer="sgd").space(100)


def test_a_range_slides_to_hold_the_protocols_default(cell):
    decay = cell("waterbirds", optimizer="momentum").space(100)["optimizer.weight_decay"]

    assert decay.low < decay.default == 1.0 < decay.high


def test_a_protocol_can_set_a_range(cell):
    assert ends(cell("narrow"))["optimizer.lr"] == (1e-4, 2e-3, True)


@pytest.mark.parametrize(
    ("setting", "log", "complement"),
    [
        ("lr={low=1e-5, high=1}", True, False),
        ("lr={low=1e-5, high=1, log=false}", False, False),
        ("weight_decay={low=0, high=1}", False, False),
        ("beta2={low=0.9, high=0.999}", False, True),
        ("beta2={low=0.9, high=0.999, log=false}", False, False),
    ],
)
def test_a_range_without_log_takes_the_settings_own_scale(cell, setting, log, complement):
    key = setting.partition("=")[0]

    span = cell("rotated-digits", f"optimizers.0.{setting}").space(100)[f"optimizer.{key}"]

    assert (span.log, span.complement) == (log, complement)


def test_only_ends_that_the_user_did_not_write_may_move_and_never_towards_erm(cell):
    written = "optimizers.0.eps={low=1e-8, high=1e-6}"

    space = cell("rotated-digits", written, algorithm="irm").space(100)

    assert space["optimizer.lr"].floor < 1e-6 < 1 < space["optimizer.lr"].ceiling
    assert (space["optimizer.eps"].floor, space["optimizer.eps"].ceiling) == (None, None)
    assert space["optimizer.beta2"].ceiling < 1
    assert space["algorithm.weight"].floor is None
    assert space["algorithm.weight"].low >= 1


def test_a_penalty_is_clipped_unless_a_published_protocol_or_the_user_says_otherwise(cell):
    def clip(dataset, *overrides, algorithm="irm"):
        return cell(dataset, *overrides, algorithm=algorithm).trial().train.clip

    assert clip("rotated-digits") == 1
    assert clip("rotated-digits", algorithm="erm") == 0
    assert clip("rotated-digits", "datasets.0.train.clip=0") == 0
    assert clip("rotated-digits", DOMAINBED) == clip("cmnist") == clip("sem") == 0


def test_domainbeds_space_for_mnist(cell):
    found = cell("rotated-mnist", DOMAINBED, algorithm="irm")

    assert ends(found) == {
        "train.batch_size": (5 * 8, 5 * 511, True),
        "algorithm.weight": (0.1, 1e5, True),
        "algorithm.anneal": (1, 10_000, True),
        "optimizer.lr": (10**-4.5, 10**-2.5, True),
    }
    assert list(defaults(found.space(200)).values()) == [5 * 64, 100, 500, 1e-3]
    assert found.search.name == "random"
    assert found.trial().select_before_penalty


@pytest.mark.parametrize(("dataset", "domains", "most"), [("pacs", 3, 45), ("domain-net", 5, 31)])
def test_domainbeds_space_for_photographs(cell, dataset, domains, most):
    found = cell(dataset, DOMAINBED)
    search = found.start_search(found.space(5001), 0)

    assert ends(found) == {
        "model.dropout": (0, 0.1, 0.5),
        "train.batch_size": (domains * 8, domains * most, True),
        "optimizer.lr": (1e-5, 10**-3.5, True),
        "optimizer.weight_decay": (1e-6, 1e-2, True),
    }
    assert list(search.ask().values()) == [0, domains * 32, 5e-5, 0]
    assert {search.ask()["train.batch_size"] % domains for _ in range(20)} == {0}


def test_an_algorithm_adjusts_the_other_settings_of_a_space(cell):
    found = cell("pacs", DOMAINBED, algorithm="fussy")

    assert found.trial().train.batch_size == 3 * 8
    assert "train.batch_size" not in ends(found)
    assert ends(found)["optimizer.beta1"] == (0, 0.5)


@pytest.mark.parametrize(
    ("optimizer", "own"),
    [
        ("sgd", {}),
        ("nesterov", {"momentum": (0, 0.99999, False)}),
        ("rmsprop", {"momentum": (0, 0.99999, False), "alpha": (0, 0.999, False)}),
        ("adam", {"beta1": (0, 0.999, False), "beta2": (0, 0.999, False)}),
    ],
)
def test_the_optimizer_studys_space(cell, optimizer, own):
    found = cell("pacs", STUDY, optimizer=optimizer)
    shared = {"lr": (1e-5, 1e-2, True), "weight_decay": (1e-6, 1e-2, True)}
    eps = {"eps": (1e-8, 1e-3, True)} if optimizer in ("rmsprop", "adam") else {}

    assert ends(found) == {f"optimizer.{key}": span for key, span in (shared | own | eps).items()}
    assert not any(s.complement or s.floor or s.ceiling for s in found.space(100).values())
    assert defaults(found.space(100)) is None
    assert not found.trial().select_before_penalty


def test_the_optimizer_study_searches_the_decay_only_where_the_rate_decays(cell):
    assert {"train.decay_rate", "train.decay_at"} < ends(cell("backgrounds", STUDY)).keys()
    assert "train.decay_rate" not in ends(cell("backgrounds"))
