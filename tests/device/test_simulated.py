"""The simulated device against what CUDA is documented to do."""

import copy
import io

import pytest
import torch
from device.simulated import Counts, SimulatedDevice
from torch import nn

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real device")


@pytest.fixture
def device():
    with SimulatedDevice() as device:
        yield device


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: nn.Linear(3, 2)(x),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.stack([x.sum(), torch.zeros(())]),
        lambda x: x.numpy(),
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
        lambda x: torch.func.vmap(lambda row: row * torch.ones(1))(x),
    ],
)
def test_what_cuda_refuses_is_refused(device, mistake):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mistake(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda x: x * torch.tensor(2.0), Counts(operators=1)),
        (lambda x: x[1:].view(1, 2).t(), Counts()),
        (lambda x: x[0].item(), Counts(operators=1, waits=1)),
        (lambda x: x.tolist(), Counts(waits=1)),
        (lambda x: x.cpu(), Counts(waits=1)),
        (lambda x: x[x > 0], Counts(operators=2, waits=1)),
        (lambda x: x.nonzero(), Counts(operators=1, waits=1)),
        (lambda x: x[[0, 1]], Counts(1, uploads=1, pageable=1, waits=1)),
        (lambda x: x.new_tensor([1.0]), Counts(1, uploads=1, pageable=1, waits=1)),
        (lambda x: torch.ones(3).to(x, non_blocking=True), Counts(1, uploads=1, pageable=1)),
        (lambda x: x.copy_(torch.ones(3, pin_memory=True), True), Counts(1, uploads=1)),
    ],
)
def test_what_costs_time_on_cuda_is_counted(device, use, expected):
    x = torch.ones(3, device="cuda")
    before = copy.copy(device.counts)

    use(x)

    assert device.counts - before == expected


def test_weights_gradients_copies_and_saved_tensors_stay_on_the_device(device):
    net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    weight = net[0].weight
    net.cuda()(torch.rand(4, 3).cuda()).max(1).values.sum().backward()
    file = io.BytesIO()
    torch.save([weight, torch.ones(1)], file)
    file.seek(0)
    saved, hosted = torch.load(file)

    assert all(t.is_cuda for t in (weight, weight.grad, saved, *copy.deepcopy(net).buffers()))
    assert not any(t.is_cuda for t in (hosted, *net.cpu().state_dict().values()))


def test_the_device_has_a_random_state_of_its_own(device):
    host, own = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(own)

    assert torch.equal(torch.rand(3, device="cuda"), first)
    assert torch.equal(torch.get_rng_state(), host)


def test_nothing_of_the_device_outlasts_its_block():
    with SimulatedDevice():
        left = torch.ones(3, device="cuda")

    assert not torch.cuda.is_available()
    assert (left + torch.ones(3)).numpy().tolist() == [2, 2, 2]
