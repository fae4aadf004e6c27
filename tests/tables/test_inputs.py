import json

import numpy as np
import pandas as pd
import pytest
import torch
from harness import run_spec
from tables.saved import opened, raw_values, visits

from oodbench.api import Batch, Rows, UserError
from oodbench.builtin.algorithms.risks.mixup import MixedRisk
from oodbench.builtin.datasets.table.encoding import Encoder, Encoding
from oodbench.builtin.datasets.table.tasks import TableRegression
from oodbench.builtin.models.small import MLP
from oodbench.builtin.models.tabular import Tabular
from oodbench.store import query

NAN = np.nan


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        (["1.5", "", "?", "N/A", "#DIV/0!", "2"], {}, [1.5, NAN, NAN, NAN, NAN, 2]),
        (["-999", "refused", "2"], {"missing": ["-999", "refused"]}, [NAN, NAN, 2]),
        (["$1,200.50", "-$3", "NA"], {}, [1200.5, -3, NAN]),
        (["Yes", "no", "TRUE", ""], {}, [1, 0, 1, NAN]),
        (["pro", "Basic", " PRO", "None", "NA", ""], {}, [2, 0, 2, 1, NAN, NAN]),
        (["0", "1", "3+"], {}, [0, 1, 2]),
        (["90210", "10001"], {"categories": "x"}, [1, 0]),
        (["1970-01-03", "", "1971-01-01"], {}, [2, NAN, 365]),
        (["02/01/1970"], {"day_first": True}, [1]),
        ([f"{n} kg" for n in range(30)], {}, list(range(30))),
    ],
)
def test_cells_become_the_raw_values_that_a_model_takes(tmp_path, cells, settings, expected):
    dataset = opened(tmp_path, visits(x=np.resize(cells, 300)), inputs=["a", "x"], **settings)

    np.testing.assert_array_equal(raw_values(dataset)[: len(cells), 1], expected)


def test_encoding_is_fitted_on_training_rows_and_what_they_lack_is_encoded_as_their_average():
    train = np.array([[1, 0], [3, 0], [NAN, 0], [NAN, 1], [1, 1], [3, 2]], np.float32)
    encode = Encoder(Encoding.fit(train, ["number", "category"]))
    encoded = encode(torch.tensor([[4, 1], [NAN, 2], [2, -1], [2, NAN]]))

    # The number, the category's own column, no number, category 0 and category 1.
    expected = [[2, 0, 0, -1 / 2, 2 / 3], [0, 0, 2 / 3, 0, 0], [0] * 5, [0] * 5]
    np.testing.assert_allclose(encoded, expected, atol=1e-6)


def test_a_dates_weekday_is_encoded_alike_in_any_week():
    encode = Encoder(Encoding.fit(np.arange(30, dtype=np.float32)[:, None], ["date"]))
    monday, later_monday, tuesday = encode(torch.tensor([[4.0], [704], [5]]))[:, 1:]

    assert monday.tolist() == pytest.approx(later_monday.tolist(), abs=1e-3)
    assert (monday - tuesday).norm() == pytest.approx(2 * np.sin(np.pi / 7), abs=1e-3)


def test_categories_are_learnt_although_the_test_has_one_that_training_lacks(tmp_path):
    frame = visits(plan=np.random.default_rng(1).choice(["basic", "plus", "pro"], 300))
    frame["y"] = (frame.plan == "plus") ^ (frame.a > 0)
    frame.loc[:2, ["plan", "b"]] = ["trial", NAN]
    opened(tmp_path, frame)
    spec = 'seeds = [0]\nsearch.name = "none"\n[[datasets]]\nname = "table"\npath = "rows.csv"\n'
    study = run_spec(
        tmp_path, f'{spec}target = "y"\ndomain = "site"\ntest = "east"\ntrain.steps = 151'
    )

    assert (
        query(study, "SELECT max(ood_score) AS best FROM checkpoints").best[0] > 0.9
    )  # 0.6 without


def test_default_inputs_leave_out_roles_and_identifiers_and_say_so(tmp_path):
    rng = np.random.default_rng(1)
    frame = visits(
        n=np.arange(300),
        code=[f"V{n:x}" for n in rng.permutation(300)],
        PatientID=rng.integers(150, size=300),
        ward_id=rng.integers(4, size=300),
        income=rng.choice(10**6, 300, replace=False),
        sex=np.resize(["f", "m"], 300),
        skipped=1,
    )
    dataset = opened(tmp_path, frame, groups="sex", ignore="skipped")

    assert dataset.legend(None)["columns"] == ["a", "b", "ward_id", "income"]
    assert dataset.notes() == (
        'Left out of the inputs, as an identifier: "n", "code", "PatientID".',
    )


@pytest.mark.parametrize(
    ("target", "leak"),
    [
        ("y", lambda f: f.y.map({"ill": "ward", "well": "home"})),
        ("y", lambda f: f.y.str[0] + f.site),
        ("y", lambda f: (f.y == "ill") * (1 + f.a.abs())),
        ("y", lambda f: f.a.where(f.y == "ill")),
        ("a", lambda f: np.exp(f.a)),
    ],
)
def test_a_column_that_gives_the_target_away_is_refused_unless_it_is_named(tmp_path, target, leak):
    frame = visits().assign(later=leak)

    with pytest.raises(UserError, match=r'gives the target away.*ignore = \["later"\]'):
        opened(tmp_path, frame, target=target).task()
    named = opened(tmp_path, frame, target=target, inputs=["b", "later"])
    assert named.notes() == ('The input "later" alone gives the target away.',)


def test_two_columns_of_texts_are_a_pair(tmp_path):
    first, second = ([f"{word} is number {n}" for n in range(300)] for word in ("it", "that"))
    dataset = opened(tmp_path, visits(p=first, q=second).drop(columns=["a", "b"]))

    assert dataset.task().modality == "text"
    assert raw_values(dataset)[7] == ("it is number 7", "that is number 7")


def test_new_rows_are_read_as_the_training_file_was(tmp_path):
    frame = visits(plan=["basic", "pro"] * 150, day=["13/01/1970", "02/01/1970"] * 150)
    dataset = opened(tmp_path, frame)
    legend = json.loads(json.dumps(dataset.legend(None)))
    (new := tmp_path / "new.tsv").write_text(
        "Day\tplan\tb\tx\ta\n01/02/1970\tPRO\t?\t0\t1\n\tnew\t2\t0\t3\n"
    )
    [unlabelled] = dataset.read_new(new, legend)
    frame[:3].assign(y=["well", "", "odd"]).to_parquet(tmp_path / "new.parquet")
    [labelled] = dataset.read_new(tmp_path / "new.parquet", legend)

    np.testing.assert_array_equal(unlabelled.inputs.values, [[1, NAN, 1, 31], [3, 2, -1, NAN]])
    assert unlabelled.targets is None
    assert labelled.inputs.values.tolist() == raw_values(dataset)[:3].tolist()
    assert labelled.targets.tolist() == [1, -1, -1]


@pytest.mark.parametrize("text", ["1,2,east,ill\n", "1,2,east\n", "b,a\n2,1\n"])
def test_after_a_file_without_a_header_new_rows_need_neither_header_nor_target(tmp_path, text):
    dataset = opened(tmp_path, pd.DataFrame(), columns=["a", "b", "site", "y"])
    visits().to_csv(tmp_path / "rows.csv", index=False, header=False)
    (tmp_path / "new.csv").write_text(text)

    assert len(raw_values(dataset)) == 300
    [rows] = dataset.read_new(tmp_path / "new.csv", dataset.legend(None))
    assert rows.inputs.values.tolist() == [[1, 2]]


def test_the_ensembles_prediction_is_the_mean_of_what_its_members_train_on():
    torch.manual_seed(0)
    rows = Rows.of(torch.randn(50, 2), torch.randn(50))
    task = TableRegression(shape=(2,), groups=(), kinds=("number", "number")).fitted(rows)
    net = task.adapt(Tabular(dropout=0, members=3, width=8).build(task), rows)
    x = torch.tensor([[0.3, -1.0]])
    members = net(x.expand(60, 2)).detach().round(decimals=5).unique()

    assert len(members) == 3
    assert net.eval()(x).item() == pytest.approx(members.mean().item(), abs=1e-4)


@pytest.mark.parametrize("model", [MLP, Tabular])
def test_a_network_too_large_to_allocate_is_refused(model):
    with pytest.raises(UserError, match="the limit is 1,000,000,000"):
        model(width=16_384, depth=50).build(TableRegression(shape=(2,), groups=()))


def test_mixup_never_gives_the_network_a_position_between_two_categories():
    x, env = torch.tensor([[0.0], [0], [2], [2]]), torch.tensor([0, 0, 1, 1])
    rows = Rows.of(x, [0.0, 0, 1, 1])
    task = TableRegression(shape=(1,), groups=(), kinds=("category",)).fitted(rows)
    net, seen = task.adapt(MLP(width=2).build(task), rows), []
    net.features.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    MixedRisk(task, 100, 0)(net, Batch(x, env.float(), env, torch.arange(2)))

    assert torch.cat(seen).unique().tolist() == [0, 2]
