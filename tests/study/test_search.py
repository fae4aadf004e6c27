import math
from itertools import pairwise
from statistics import median

import pytest
from harness import run_spec, write_spec
from hypothesis import given
from hypothesis import strategies as st

from oodbench.builtin.searches.strategies import Smac
from oodbench.search import FULL, Choices, RandomSearch, Range, SearchSettings
from oodbench.spec import load_study
from oodbench.store import query
from oodbench.util.errors import UserError

SPACE = {"lr": Range(1e-5, 1e-1, log=True), "momentum": Range(0, 1), "decay": Range(0, 1)}


def cost(values):
    distance = (math.log10(values["lr"]) + 2) ** 2 / 9 + (values["momentum"] - 0.8) ** 2
    return (distance + (values["decay"] - 0.3) ** 2) / 3


def proposals(name, seed, count, space=SPACE, judge=cost, **settings):
    search, seen = SearchSettings(name=name, **settings).start(space, seed), []
    for _ in range(count):
        seen.append(search.ask())
        search.tell(seen[-1], judge(seen[-1]))
    return seen


@pytest.mark.parametrize(("surrogate", "trials"), [("gp", 30), ("gp", 90), ("forest", 40)])
def test_smac_learns_from_what_it_is_told(surrogate, trials):
    late = proposals("smac", 0, trials, surrogate=surrogate)[-15:]

    assert median(map(cost, late)) < median(map(cost, proposals("random", 0, 40))) / 3


def test_smac_learns_a_choice_beside_a_range():
    def judge(values):
        return (values["kind"] != "c") / 2 + abs(values["size"] - 0.3) / 2

    late = proposals("smac", 0, 24, {"kind": Choices(tuple("abcde")), "size": Range(0, 1)}, judge)

    assert median(map(judge, late[-10:])) < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_the_defaults_and_seven_more_trials_meet_each_eighth_of_each_range(seed):
    space = {
        "a": Range(0, 8, default=2.5),
        "b": Range(0, 8, default=8),
        "c": Range(0, 8, default=0),
    }

    seen = proposals("smac", seed, 8, space, lambda _: 0.5, initial=8)

    for key in space:
        assert sorted(min(int(values[key]), 7) for values in seen) == list(range(8))


def test_smac_goes_on_when_every_trial_diverges():
    seen = proposals("smac", 0, 12, judge=lambda values: None)

    assert len({repr(values) for values in seen}) == 12


@pytest.mark.parametrize("name", ["smac", "random"])
def test_a_finite_space_is_tried_once_each(name):
    space = {"sizes": Choices(([1], [2, 3], "full")), "depth": Range(1, 3, integer=True)}

    seen = proposals(name, 0, 9, space, lambda values: values["depth"] / 4)

    assert len({repr(values) for values in seen}) == 9
    assert {type(values["depth"]) for values in seen} == {int}


def test_a_random_settings_draws_do_not_depend_on_the_other_settings():
    alone, together = RandomSearch({"lr": SPACE["lr"]}, 3), RandomSearch(SPACE, 3)

    assert [alone.ask()["lr"] for _ in range(5)] == [together.ask()["lr"] for _ in range(5)]


def test_a_log_range_spends_equally_on_each_decade():
    assert [SPACE["lr"].at(q) for q in (0, 0.25, 0.5)] == pytest.approx([1e-5, 1e-4, 1e-3])


@given(st.integers(1, 50), st.integers(1, 50), st.booleans(), st.floats(0, 1, exclude_max=True))
def test_an_integer_draw_stays_in_its_range(low, width, log, quantile):
    span = Range(low, low + width, log, integer=True)
    value = span.at(quantile)

    assert isinstance(value, int)
    assert low <= value <= low + width
    assert span.at(span.quantile(value)) == value


def test_smac_takes_a_range_of_tiny_values():
    seen = proposals("smac", 0, 8, {"eps": Range(1e-20, 1e-14, log=True)}, lambda v: v["eps"])

    assert all(1e-20 <= values["eps"] <= 1e-14 for values in seen)
    assert len({values["eps"] for values in seen}) == 8


def test_a_replay_that_takes_another_path_still_tries_each_setting_once():
    search = SearchSettings(name="random").start({"depth": Range(1, 4, integer=True)}, 0)
    for depth in (4, 2, 1):
        search.ask(known={"depth": depth})

    assert search.ask() == {"depth": 3}


def rates(default=1e-5, **reach):
    return {
        "lr": Range(1e-6, 1e-4, log=True, default=default, **reach),
        "decay": Range(1e-6, 1e-2, log=True, default=0.0),
    }


def distance_from(best):
    return lambda values: min(abs(math.log10(values["lr"] / best)) / 8, 1)


def best_rate(seen, judge):
    return min(seen, key=judge)["lr"]


@pytest.mark.parametrize("name", ["smac", "random"])
def test_trial_0_is_the_defaults_even_outside_a_range(name):
    assert proposals(name, 0, 2, rates(), lambda _: 0.5)[0] == {"lr": 1e-5, "decay": 0.0}


@pytest.mark.parametrize("best", [1e-1, 1e-9])
def test_a_search_finds_a_rate_three_decades_past_an_end_that_may_move(best):
    judge = distance_from(best)

    seen = proposals("smac", 0, 20, rates(floor=1e-10, ceiling=1), judge)

    assert best / 5 < best_rate(seen, judge) < best * 5
    assert all(1e-10 <= values["lr"] <= 1 for values in seen)


def test_a_search_stays_inside_ends_that_may_not_move():
    seen = proposals("smac", 0, 14, rates(), distance_from(1e-1))

    assert max(values["lr"] for values in seen) <= 1e-4


def test_a_search_stays_inside_a_range_that_holds_the_best():
    seen = proposals("smac", 0, 14, rates(floor=1e-10, ceiling=1), distance_from(1e-5))

    assert all(1e-6 <= values["lr"] <= 1e-4 for values in seen)


def test_a_search_goes_lower_when_every_trial_diverges():
    seen = proposals("smac", 0, 6, rates(floor=1e-10, ceiling=1), lambda _: None)

    assert seen[4]["lr"] == pytest.approx(1e-7)


def test_hyperband_starts_at_the_defaults_and_moves_past_an_end():
    search = SearchSettings(name="hyperband").start_pruning(rates(ceiling=1), 0)
    judge, requests = distance_from(1e-1), []
    while search.started < 40:
        requests.append(search.ask())
        search.tell(requests[-1], judge(requests[-1].values))

    assert requests[0].values == {"lr": 1e-5, "decay": 0.0}
    assert best_rate([one.values for one in requests if one.rung == FULL], judge) >= 1e-3


@pytest.mark.parametrize("lag", [1, 4, 20])
def test_hyperband_promotes_a_rung_at_a_time_however_late_results_come(lag):
    search, requests = SearchSettings(name="hyperband").start_pruning(SPACE, 0), []
    while search.started < 45:
        if len(requests) >= lag:
            search.tell(requests[-lag], cost(requests[-lag].values))
        requests.append(search.ask())

    paths = [[one.rung for one in requests if one.number == number] for number in range(45)]
    assert all(later == 3 * rung for path in paths for rung, later in pairwise(path))
    first = {one.number: cost(one.values) for one in requests if one.number < 6}
    assert sorted(map(len, paths[:6])) == [1, 1, 1, 1, 2, 3]
    assert paths[min(first, key=first.get)] == [1, 3, 9]


def test_one_minus_a_decay_is_spread_evenly_over_its_decades():
    decay = Range(0.9, 0.9999, complement=True)

    assert [decay.at(q) for q in (0, 1 / 3, 2 / 3)] == pytest.approx([0.9, 0.99, 0.999])


def test_smac_keeps_a_batch_a_multiple_of_the_domains():
    space = {"batch": Range(24, 135, log=True, integer=True, unit=3, default=96)}

    seen = proposals("smac", 0, 10, space, lambda values: values["batch"] / 200)

    assert {values["batch"] % 3 for values in seen} == {0}


PLUGINS = """
from typing import Annotated

import torch
from oodbench.api import Optimizer, Search, hookimpl
from oodbench.api.search import Strategy

class Timid(Optimizer):
    lr: Annotated[float, Search(1e-5, 1e-3, log=True)] = 1e-4

    def build(self, net):
        return torch.optim.SGD(net.parameters(), self.lr)

class Walk:
    def __init__(self, space, stride):
        self.space, self.stride, self.place = space, stride, 0

    def ask(self):
        self.place += self.stride
        return {key: span.low + self.place for key, span in self.space.items()}

    def tell(self, values, cost):
        pass

class Walking(Strategy):
    stride: float = 0.5

    def start(self, space, seed):
        return Walk(space, self.stride)

@hookimpl
def oodbench_optimizers():
    return {"timid": __name__ + ":Timid"}

@hookimpl
def oodbench_searches():
    return {"walking": __name__ + ":Walking"}
"""
SPEC = """
plugins = ["mine.py"]
keep = "none"
search = { trials = 12, parallel = 2 }
optimizers = [{ name = "timid" }]
datasets = [{ name = "rotated-digits", model = "linear", train = { steps = 30, batch_size = 40 } }]
"""
RATES = "SELECT (params->>'$.optimizer.lr')::DOUBLE AS lr FROM trials ORDER BY number"


def test_a_study_that_moves_past_an_end_is_the_same_when_run_in_two_parts(tmp_path):
    for name in ("whole", "parts"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.py").write_text(PLUGINS)

    whole = query(run_spec(tmp_path / "whole", SPEC), RATES).lr
    run_spec(tmp_path / "parts", SPEC, "search.trials=9")
    parts = query(run_spec(tmp_path / "parts", SPEC), RATES).lr

    assert whole[0] == 1e-4
    assert whole.max() >= 0.1
    assert parts.tolist() == whole.tolist()


def test_a_study_begun_under_other_proposals_is_refused(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(PLUGINS)
    with monkeypatch.context() as earlier:
        earlier.setattr(Smac, "revision", 0)
        run_spec(tmp_path, SPEC, "search.trials=1")

    with pytest.raises(UserError, match=r"(?s)search\.revision: was null.*--out"):
        run_spec(tmp_path, SPEC)


def test_a_search_plugin_takes_its_settings_and_is_held_to_its_space(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    overrides = ["search={name='walking', stride=0.25}", "optimizers.0.lr={low=0.5, high=1}"]
    [cell] = load_study(write_spec(tmp_path, SPEC), overrides).cells
    search = cell.start_search(cell.space(30), 0)

    assert [search.ask()["optimizer.lr"] for _ in range(3)] == [0.5, 0.75, 1.0]
    with pytest.raises(UserError, match=r"Walking proposed .*1\.25.* outside its space"):
        search.ask()


@pytest.mark.parametrize(("name", "shared"), [("smac", False), ("random", True)])
def test_held_out_domains_share_draws_only_in_a_search_that_ignores_results(tmp_path, name, shared):
    text = f"search.name = '{name}'\ndatasets = [{{ name = 'rotated-digits', test = [0, 15] }}]"
    cells = load_study(write_spec(tmp_path, text)).cells
    searches = [cell.start_search(cell.space(100), 0) for cell in cells]

    first, second = ([search.ask(), search.ask()][1] for search in searches)

    assert (first == second) is shared
