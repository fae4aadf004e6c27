"""What `precision = "auto"` comes to on a CPU, with its capability patched."""

import pytest
import torch
from harness import run_spec

from oodbench.store import query

SPEC = """
seeds = [0]
search = { name = "none" }
[[datasets]]
name = "rotated-digits"
train = { steps = 1, batch_size = 32, train_sample = 8 }
"""
WIDE = 'datasets.0.model={ name = "mlp", width = 128, depth = 1 }'
CONVNET = 'datasets.0.model={ name = "convnet", width = 8 }'
LARGE_BATCH = "datasets.0.train.batch_size=16384"


def precisions(folder, monkeypatch, native, *overrides):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    study = run_spec(folder, SPEC, *overrides)
    return query(study, "SELECT precision FROM trials ORDER BY seed").precision.tolist()


@pytest.mark.parametrize(
    ("native", "overrides", "expected"),
    [
        (True, [WIDE], "fp32"),
        (True, [CONVNET], "fp32"),
        (True, [WIDE, LARGE_BATCH], "bf16"),
        (False, [WIDE, LARGE_BATCH], "fp32"),
        (True, [WIDE, LARGE_BATCH, "datasets.0.train.precision=fp32"], "fp32"),
    ],
)
def test_only_a_large_step_on_a_capable_cpu_takes_bf16(
    tmp_path, monkeypatch, native, overrides, expected
):
    assert precisions(tmp_path, monkeypatch, native, *overrides) == [expected]


def test_a_study_that_began_in_fp32_continues_in_it(tmp_path, monkeypatch):
    precisions(tmp_path, monkeypatch, False, WIDE, LARGE_BATCH)

    found = precisions(tmp_path, monkeypatch, True, WIDE, LARGE_BATCH, "seeds=[0, 1]")

    assert found == ["fp32", "fp32"]


def test_measurements_are_never_rounded_to_bf16(tmp_path, monkeypatch):
    sem = 'datasets=[{ name = "sem", model = "mlp", train = { steps = 1, batch_size = 4096 } }]'

    assert precisions(tmp_path, monkeypatch, True, sem) == ["fp32"]
