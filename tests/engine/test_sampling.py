import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from oodbench.api import Rows, Train
from oodbench.data.sampling import Sampler, ahead


def make_rows(sizes):
    env = np.repeat(np.arange(len(sizes)) * 10, sizes)
    return Rows.of(np.arange(len(env), dtype=np.float32)[:, None], np.arange(len(env)), env)


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(12, 50), st.integers(0, 99)
)
def test_a_balanced_batch_has_its_size_and_equal_shares(sizes, size, step):
    rows = make_rows(sizes)

    picked = Sampler(rows, Train(batch_size=size), True, 0).draw(step)

    counts = np.unique(rows.env[picked], return_counts=True)[1]
    assert (len(picked), len(counts)) == (size, len(sizes))
    assert counts.max() - counts.min() <= 1


@given(st.integers(1, 60), st.integers(1, 20))
def test_each_epoch_visits_every_row(count, size):
    train = Train(batch_size=size)
    sampler, steps = Sampler(make_rows([count]), train, False, 0), train.steps_per_epoch(count)

    for epoch in range(2):
        seen = np.concatenate([sampler.draw(epoch * steps + step) for step in range(steps)])
        assert sorted(seen[:count]) == list(range(count))


def test_group_wise_batches_name_their_environments():
    rows = make_rows([5] * 9)
    sampler = Sampler(rows, Train(batch_size=8, envs_per_batch=2), True, 0)

    batches = list(sampler.batches(range(40), torch.device("cpu")))

    assert {env for batch in batches for env in batch.env_ids.tolist()} == set(range(9))
    for batch in batches:
        assert batch.env.bincount().tolist() == [4, 4]
        assert (batch.env_ids[batch.env] == batch.y // 5).all()
        assert (batch.x[:, 0] == batch.y).all()


def test_checkpoints_follow_domainbeds_cadence_or_each_epochs_end():
    def checkpoints(train):
        return [step for step in range(train.total_steps(10)) if train.is_checkpoint(step, 10)]

    assert checkpoints(Train(steps=250, eval_every=100)) == [0, 100, 200, 249]
    assert checkpoints(Train(epochs=3, batch_size=4, eval_every="epoch")) == [2, 5, 8]


def test_loading_ahead_keeps_the_order():
    assert list(ahead(abs, range(0, -9, -1))) == list(range(9))
