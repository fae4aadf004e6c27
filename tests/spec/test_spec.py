import itertools
from pathlib import Path

import pytest
from harness import with_toys, write_spec
from images.miniatures import write_image

from oodbench.plugin.protocol import Train
from oodbench.search import Choices
from oodbench.spec import load_study
from oodbench.spec.domains import held_out
from oodbench.util.errors import UserError

UNLABELED = "datasets.0.unlabeled=true"
SPEC = """
[[datasets]]
name = "rotated-digits"
[[optimizers]]
name = "adam"
[[algorithms]]
name = "irm"
"""


@pytest.fixture
def cells(tmp_path):
    return lambda *overrides, text=SPEC: load_study(write_spec(tmp_path, text), overrides).cells


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizers.0.lr={low=0.1, high=0.1}", r"optimizers\[0\].lr needs low < high"),
        (
            "algorithms.0.wieght=1",
            r'algorithms\[0\].wieght is not a setting of "irm".\s+.*"weight"',
        ),
        ("optimizers.0.momentum=0.9", r'optimizers\[0\].momentum is not a setting of "adam"'),
        ('algorithms.0.rescale="False"', r"algorithms\[0\].rescale cannot be 'False'"),
        ("algorithms.0.rescale=0", r"algorithms\[0\].rescale cannot be 0"),
        ("optimizers.0.lr=true", r"optimizers\[0\].lr cannot be True"),
        ("optimizers.0.lr=nan", r"optimizers\[0\].lr cannot be nan"),
        ("optimizers.0.lr=-1", "greater than 0"),
        ("optimizers.0.beta1={low=0.5, high=1.5}", "beta1 cannot be 1.5"),
        ("optimizers.0.weight_decay={low=0, high=1, log=true}", "low must be above 0"),
        ("optimizers.0.lr={lo=1, high=2}", 'lr.lo is not part of a range. Did you mean "low"'),
        ("optimizers.0.lr={grid=[]}", "one or more values"),
        ("optimizers.0.lr={choices=[1, 1.0]}", "repeats a value"),
        ("optimizers.0.name=Adam", r'optimizers\[0\].name: .* Did you mean "adam"'),
        ("datasets.0.train.step=5", r'datasets\[0\].train.step .*\s+Did you mean "steps"'),
        ("datasets.0.train.steps=2.5", "steps cannot be 2.5"),
        ("datasets.0.modle=1", 'Did you mean "model"'),
        ("datasets.0.model.widht=5", 'Did you mean "width"'),
        ("datasets.0.test=['90']", r'datasets\[0\].test: there is no domain "90"'),
        ("datasets.0.optimizers=['adma']", 'Did you mean "adam"'),
        ("datasets.3.train.steps=5", 'there is no entry "3"'),
        ("search.trails=5", 'search.trails is not a valid key. Did you mean "trials"'),
        ("search.name=smack", 'Did you mean "smac"'),
        ("search.trials=0", "search.trials cannot be 0"),
        ("seed=1", 'Did you mean "seeds"'),
        ("seeds=[1, 1]", "a seed is repeated"),
        ("name=../elsewhere", "cannot be a path"),
        ("select=leave-one-out", 'needs search.name = "random"'),
        ("optimizers=[{name='sgd'}, {name='sgd', lr=1}]", "Tell them apart with label"),
        ("datasets=[{name='colored-digits', label_noise={low=0, high=0.5}}]", "cannot be searched"),
        ("optimizers=[{name='sgd', lr=1}, {name='sgd', lr={grid=[1, 2]}}]", "Tell them apart"),
        (
            "datasets.0.model={name='convnet', width={low=8, high=32}}",
            "multiple of 8. Use . choices",
        ),
        ("search.trials=3000000", "The limits are"),
        ("search.trials", "KEY=VALUE"),
        ("search.initial=0", "search.initial cannot be 0"),
        ("search.space=DomainBed", 'Did you mean "domainbed"'),
        ("datasets.0.train.steps=1e12", "steps cannot be 1000000000000"),
        ("datasets.0.train.epochs=1e12", "epochs cannot be"),
        ("datasets.0.train.batch_size={low=8, high=1e9}", "batch_size cannot be 1000000000"),
        ("name=why?", r"without '\?'"),
        (r'name="two\nlines"', r"without '\\n'"),
        (r'name="two\u2028lines"', r"without '\\u2028'"),
        ("name=" + "研" * 100, "240 bytes"),
        (r'plugins=["a\u0000.py"]', "is not a path"),
        ("compare.between=optimiser", 'Did you mean "optimizer"'),
        ("compare.between=lr", "a key that has a grid"),
        ("compare.baseline=ERM", '"ERM" is not a contender'),
        ("compare.margin=-1", "compare.margin cannot be -1"),
        ("compare={between='optimizer', baseline='irm'}", '"irm" is not a contender'),
        ("algorithms.0.train.averag=1", r'algorithms\[0\].train.averag .*Did you mean "average"'),
        ("datasets.0.unlabeled='yes'", "true or false"),
        ("exclude=[{algorithm='irn'}]", r'exclude\[0\].algorithm: .* Did you mean "irm"'),
        ("exclude=[{optimiser='adam'}]", 'Did you mean "optimizer"'),
        ("exclude=[{algorithm='irm'}]", "leaves no cell"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(cells, override, message):
    with pytest.raises(UserError, match=rf"(?s)spec.toml: .*{message}"):
        cells(override)


def test_a_huge_grid_is_refused_before_it_is_expanded(cells):
    grid = f"{{grid={[i / 1000 for i in range(1, 1000)]}}}"

    with pytest.raises(UserError, match="996,005,996,001 cells"):
        cells(*(f"optimizers.0.{key}={grid}" for key in ("lr", "beta1", "beta2", "eps")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name = ", "not valid TOML"),
        ("", "datasets is required"),
        ('[datasets]\nname = "pacs"', r"write \[\[datasets\]\]"),
        ("#" * 1_000_001, "up to 1,000,000 bytes"),
    ],
    ids=["syntax", "empty", "table", "size"],
)
def test_a_file_that_is_no_spec_is_refused(cells, text, message):
    with pytest.raises(UserError, match=message):
        cells(text=text)


def test_a_spec_saved_on_windows_reads_the_same(cells, tmp_path):
    path = tmp_path / "windows.toml"
    path.write_bytes(SPEC.replace("\n", "\r\n").encode("utf-8-sig"))

    assert load_study(path).cells[0].id == cells()[0].id


def test_a_name_alone_gives_domainbeds_protocol(cells):
    [cell] = cells("datasets.0.name=colored-mnist")
    params = cell.params()

    assert cell.held_out == ("-90%",)
    assert params["model"]["name"] == "convnet"
    assert [params["train"][k] for k in ("steps", "batch_size", "eval_every")] == [5001, 128, 100]


def test_the_default_anneal_leaves_half_of_a_short_trial_to_the_penalty(cells):
    assert cells()[0].params(steps=200)["algorithm"]["anneal"] == 100
    assert cells("algorithms.0.anneal=500")[0].params(steps=200)["algorithm"]["anneal"] == 500


def test_a_value_pins_choices_are_searched_and_a_grid_makes_cells(cells):
    found = cells(
        "optimizers.adam.lr=0.01",
        "datasets.*.model.width={choices=[8, 16]}",
        "datasets.0.train.batch_size={grid=[10, 20]}",
        "datasets.0.test=each",
    )

    assert len(found) == len({cell.id for cell in found}) == 12
    assert {cell.params()["train"]["batch_size"] for cell in found} == {10, 20}
    assert "optimizer.lr" not in found[0].space(100)
    assert found[0].space(100)["model.width"] == Choices((8, 16), default=8)


def test_epochs_replace_the_protocols_steps(cells):
    train = cells("datasets.0.train.epochs=2")[0].params()["train"]

    assert (train["steps"], train["epochs"], train["eval_every"]) == (None, 2, 50)


def test_domains_are_addressed_by_name_and_a_nested_list_holds_out_several(cells):
    found = cells("datasets.0.test=[30, ['75', '0']]")

    assert [cell.held_out for cell in found] == [("30",), ("0", "75")]
    assert [cell.params()["train"]["batch_size"] for cell in found] == [320, 256]


def test_leave_one_out_adds_each_pair_once(cells):
    found = cells("select=leave-one-out", "search.name=random", "datasets.0.test=each")

    assert [cell.auxiliary for cell in found] == [False] * 6 + [True] * 15


def test_a_dataset_can_limit_the_optimizers_that_it_crosses_with(cells):
    found = cells("optimizers=[{name='sgd'}, {name='adam'}]", "datasets.0.optimizers=['sgd']")

    assert [cell.labels["optimizer"] for cell in found] == ["sgd"]


def test_a_path_is_relative_to_the_spec_and_no_part_of_the_cells_id(cells, tmp_path):
    text = with_toys(SPEC.replace("rotated-digits", "blobs"))
    [here], [there] = (cells(f"datasets.0.size_file={p}", text=text) for p in ("n.txt", "/n.txt"))

    assert here.params()["dataset"]["size_file"] == str(tmp_path / "n.txt")
    assert here.id == there.id


def test_a_setting_that_only_lifts_a_refusal_is_no_part_of_the_cells_id(cells, tmp_path):
    for domain, name in itertools.product("ab", "xy"):
        write_image(tmp_path / "photos" / domain / name / "0.png")
    table = "datasets.0={name='image-folder', path='photos', test='a'}"

    assert cells(table)[0].definition == cells(table, "datasets.0.exact_names=true")[0].definition


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("benchmarks/*.toml")), ids=lambda path: path.stem
)
def test_every_bundled_spec_is_valid(path):
    study = load_study(path)

    assert study.cells
    assert study.spec.name == path.stem


def test_a_grid_over_paths_gives_cells_of_their_own(cells):
    text = with_toys(SPEC.replace("rotated-digits", "blobs"))

    assert len({c.id for c in cells("datasets.0.size_file={grid=['a', 'b']}", text=text)}) == 2


def test_a_default_that_steps_cut_short_is_not_the_same_as_that_value_pinned(cells):
    [default], [pinned] = (
        cells("search.name=none"),
        cells("search.name=none", "algorithms.0.anneal=500"),
    )

    assert default.id != pinned.id


def test_each_cell_of_a_grid_over_frozen_gets_its_own_defaults(cells):
    found = cells("datasets.0={name='amazon', model={frozen={grid=[true, false]}}}")

    assert [cell.params()["optimizer"]["lr"] for cell in found] == [1e-2, 1e-5]


def test_an_algorithm_may_cross_with_only_some_optimizers(cells):
    both = 'optimizers=[{name="sgd"}, {name="adam"}]'
    methods = 'algorithms=[{name="erm"}, {name="irm", optimizers=["adam"]}]'

    pairs = [(c.labels["algorithm"], c.labels["optimizer"]) for c in cells(both, methods)]

    assert pairs == [("erm", "sgd"), ("erm", "adam"), ("irm", "adam")]
    assert cells(both, methods)[-1].id == cells()[0].id
    with pytest.raises(UserError, match=r'algorithms\[1\].optimizers.*no optimizer "adma"'):
        cells(both, methods.replace("adam", "adma"))


def test_too_many_epochs_are_refused_once_the_rows_are_known():
    with pytest.raises(UserError, match="1,000,000,000 steps"):
        Train(epochs=1e6, batch_size=10).total_steps(rows=10_000)


def test_warm_up_rises_to_the_full_rate_and_the_schedule_follows_it():
    by_share, by_count = (Train(warmup=warmup, schedule="linear") for warmup in (0.5, 4))
    expected = [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]

    assert [by_share.lr_factor(step, 8) for step in range(8)] == expected
    assert [by_count.lr_factor(step, 8) for step in range(8)] == expected


def test_a_cell_that_is_not_searched_has_the_id_that_it_had_in_release_0_1(cells):
    pinned = ("search.name=none", "algorithms.0.name=erm", "optimizers=[{name='sgd', lr=0.1}]")

    assert cells(*pinned)[0].id == "a150bed542bb74ee"


def test_a_question_names_a_grid_by_its_whole_key(tmp_path):
    overrides = ["datasets.0.train.batch_size={grid=[10, 20]}", "compare.baseline=20"]
    for between in ([], ["compare.between=batch_size"]):
        question = load_study(write_spec(tmp_path, SPEC), overrides + between).spec.compare

        assert (question.between, question.baseline) == ("train.batch_size", 20)


def test_an_algorithms_train_table_is_merged_over_its_datasets(cells):
    plain, swad = cells(
        "datasets.0.train={steps=50, eval_every=5}",
        "algorithms=[{name='erm'}, {name='erm', label='swad', train={average='swad', epochs=2}}]",
    )
    keys = ("average", "steps", "eval_every")

    assert [plain.params()["train"][key] for key in keys] == ["none", 50, 5]
    assert [swad.params()["train"][key] for key in keys] == ["swad", None, 5]
    assert plain.stage_key != swad.stage_key


def test_unlabeled_cells_are_marked_and_share_nothing_with_the_others(cells):
    plain, marked = cells(
        "datasets=[{name='rotated-digits'}, {name='rotated-digits', unlabeled=true}]"
    )

    assert (plain.trial().unlabeled, marked.trial().unlabeled) == (False, True)
    assert marked.labels["dataset"] == "rotated-digits (unlabeled)"
    assert plain.id == cells()[0].id
    assert cells("datasets.0.label=a")[0].id != cells("datasets.0.label=a", UNLABELED)[0].id


def test_exclude_leaves_out_the_cells_that_fit_all_of_a_tables_keys(cells):
    crossed = ("datasets.0.test=[0, 15]", "datasets.0.train.steps={grid=[10, 20]}")

    every = cells(*crossed)
    found = cells(*crossed, "exclude=[{test_domain=15, train.steps=[10], algorithm='irm'}]")

    assert [cell.id for cell in found] == [every[i].id for i in (0, 1, 3)]


def test_leave_one_out_on_many_domains_is_refused_before_its_pairs_are_made():
    def admit(cells):
        raise UserError(f"{cells} cells")

    with pytest.raises(UserError, match="49995000 cells"):
        held_out("each", [str(n) for n in range(10_000)], True, "datasets[0]", admit)
