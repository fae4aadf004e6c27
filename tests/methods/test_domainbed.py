"""Each method against DomainBed's own code, on the same weights, batches and draws.

`domainbed.json` holds what that code gave, the commit, and any repair that it needed first. SGD
shows the size of every gradient, and Adam what becomes of the optimizer's state.
"""

import json
from pathlib import Path

import pytest
from methods.updates import OPTIMIZERS, STEPS, Updates, summary

PEER = json.loads(Path(__file__).with_name("domainbed.json").read_text())["methods"]


@pytest.mark.parametrize(("optimizer", "micro_batch"), [("sgd", 0), ("adam", 0), ("sgd", 5)])
@pytest.mark.parametrize("name", PEER)
def test_seven_updates_give_the_peers_losses_and_weights(name, optimizer, micro_batch):
    expected = PEER[name][optimizer]
    run = Updates(name, PEER[name]["settings"], OPTIMIZERS[optimizer], micro_batch=micro_batch)

    losses = [run.take(step)["objective"] for step in range(STEPS)]

    assert losses == pytest.approx(expected["losses"], rel=3e-4)
    assert summary(run.net.parameters()) == pytest.approx(expected["weights"], abs=5e-4)
