import math
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oodbench.search import Choices, RandomSearch, Range, SearchSettings

SPACE = {"lr": Range(1e-5, 1e-1, log=True), "momentum": Range(0, 1), "decay": Range(0, 1)}


def cost(values):
    distance = (math.log10(values["lr"]) + 2) ** 2 / 9 + (values["momentum"] - 0.8) ** 2
    return (distance + (values["decay"] - 0.3) ** 2) / 3


def proposals(name, seed, count, space=SPACE, judge=cost):
    search, seen = SearchSettings(name=name).start(space, seed), []
    for _ in range(count):
        seen.append(search.ask())
        search.tell(seen[-1], judge(seen[-1]))
    return seen


def test_smac_learns_from_what_it_is_told():
    late = {name: median(map(cost, proposals(name, 0, 40)[20:])) for name in ("smac", "random")}

    assert late["smac"] < late["random"] / 2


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
    value = Range(low, low + width, log, integer=True).at(quantile)

    assert isinstance(value, int)
    assert low <= value <= low + width


def test_smac_takes_a_range_of_tiny_values():
    seen = proposals("smac", 0, 8, {"eps": Range(1e-20, 1e-14, log=True)}, lambda v: v["eps"])

    assert all(1e-20 <= values["eps"] <= 1e-14 for values in seen)
    assert len({values["eps"] for values in seen}) == 8


def test_a_replay_that_takes_another_path_still_tries_each_setting_once():
    search = RandomSearch({"depth": Range(1, 4, integer=True)}, 0)
    for depth in (4, 2, 1):
        search.ask(known={"depth": depth})

    assert search.ask() == {"depth": 3}
