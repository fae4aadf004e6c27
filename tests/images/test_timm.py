"""The `timm` model."""

import copy
import shutil
import socket

import pytest
import safetensors.torch
import torch
from harness import run_spec
from images.miniatures import batch, write_benchmark, write_tiny_resnet

from oodbench.api import Classification, UserError
from oodbench.builtin.datasets.domainbed import PACS
from oodbench.builtin.models.vision import Timm
from oodbench.store import query

TASK = Classification(shape=(3, 32, 32), outputs=7)
X = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SPEC = """
search = { name = "none" }
optimizers = [{ name = "adam", lr = 0.01 }]
[[datasets]]
name = "pacs"
image_size = 32
model = { arch = "tiny" }
train = { steps = 30, batch_size = 12, eval_every = 29 }
"""


@pytest.fixture
def tiny(tmp_path):
    """Return a local folder's name, and timm's own features of the network in it."""
    net = write_tiny_resnet(tmp_path / "tiny")
    net.reset_classifier(0)
    mean, std = torch.tensor([[0.5, 0.4, 0.3], [0.2, 0.3, 0.4]])[:, :, None, None]
    return str(tmp_path / "tiny"), net, lambda x: net((x - mean) / std)


def refuse_the_network(monkeypatch):
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("used the network"))


@pytest.mark.parametrize("batch_norm", ["frozen", "folded"])
def test_fixed_batch_norm_trains_as_timm_evaluates(tiny, batch_norm):
    arch, _, reference = tiny
    net = copy.deepcopy(Timm(arch=arch, batch_norm=batch_norm).build(TASK)).train()

    for _ in range(2):  # the first pass must leave the statistics alone
        torch.testing.assert_close(net.features(X), reference(X))


def test_frozen_batch_norm_has_the_gradients_of_the_separate_layers(tiny):
    arch, theirs, reference = tiny
    ours = copy.deepcopy(Timm(arch=arch, batch_norm="frozen").build(TASK)).features.double()
    theirs.double()

    ours(X.double()).square().sum().backward()
    reference(X.double()).square().sum().backward()

    gradients = [{k: p.grad for k, p in n.named_parameters()} for n in (ours.backbone, theirs)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("settings", [{}, {"batch_norm": "frozen", "pretrained": False}])
def test_batch_norm_is_live_by_default_and_always_without_pretrained_statistics(tiny, settings):
    net = Timm(arch=tiny[0], **settings).build(TASK)
    before = net.features.backbone.bn1.running_mean.clone()

    net(X)

    assert not torch.equal(net.features.backbone.bn1.running_mean, before)


def test_a_cold_cache_does_not_change_the_initial_weights(tiny):
    def build():
        torch.manual_seed(1)
        return Timm(arch=tiny[0], pretrained=False).build(TASK).state_dict()

    torch.testing.assert_close(build(), build(), rtol=0, atol=0)


def test_a_frozen_backbone_gives_its_features_and_follows_its_weights(tiny, tmp_path):
    arch, _, reference = tiny
    write_benchmark(tmp_path, "pacs")
    images = next(PACS(image_size=32).prepare(tmp_path, 0)).rows.inputs
    model = Timm(arch=arch, frozen=True)

    features = batch(model.encode(images), [7, 0])

    torch.testing.assert_close(features, reference(batch(images, [7, 0])))
    assert sum(p.numel() for p in model.build(TASK).parameters()) == (16 + 1) * 7
    write_tiny_resnet(tmp_path / "tiny", seed=1)
    assert not torch.allclose(batch(model.encode(images), [7, 0]), features)


@pytest.mark.parametrize("frozen", ["false", "true"])
def test_a_local_folder_trains_without_the_network(tiny, tmp_path, monkeypatch, frozen):
    write_benchmark(tmp_path, "pacs")
    refuse_the_network(monkeypatch)

    study = run_spec(tmp_path, SPEC, f"datasets.0.model.frozen={frozen}")

    assert query(study, "SELECT ood_score FROM checkpoints ORDER BY step").ood_score.iloc[-1] == 1
    [weights] = study.glob("trials/*/*.safetensors")
    trained = safetensors.torch.load_file(weights)
    assert ("features.backbone.bn1.weight" in trained) == (frozen == "false")


@pytest.mark.parametrize(
    ("arch", "shape"),
    [("test_vit", (3, 32, 32)), ("test_resnet", (2, 28, 28)), ("test_efficientnet", (1, 32, 32))],
)
def test_an_architecture_adapts_to_the_size_and_channels_of_the_data(arch, shape, monkeypatch):
    refuse_the_network(monkeypatch)
    net = Timm(arch=arch, pretrained=False).build(Classification(shape=shape, outputs=5))

    assert net(torch.rand(2, *shape)).shape == (2, 5)


def test_mistakes_are_explained(tiny, tmp_path):
    with pytest.raises(UserError, match='Did you mean "resnet50"'):
        Timm(arch="resnet_50").build(TASK)
    with pytest.raises(UserError, match="needs images, and this dataset has text"):
        Timm().build(Classification(shape=()))
    (shutil.copytree(tiny[0], tmp_path / "bare") / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"bare.*cannot be built"):
        Timm(arch=str(tmp_path / "bare")).build(TASK)


@pytest.mark.parametrize("arch", ["resnet18.tv_in1k", "hf-hub:timm/resnet18.tv_in1k@main"])
def test_once_built_a_hub_model_needs_no_network(real_data, monkeypatch, arch):
    real_data("pacs-sample")
    first = Timm(arch=arch).build(TASK).eval()
    refuse_the_network(monkeypatch)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", None)

    assert torch.equal(Timm(arch=arch).build(TASK).eval().features(X), first.features(X))


def test_pretrained_features_tell_real_pacs_photographs_apart(real_data, tmp_path):
    study = run_spec(
        tmp_path,
        SPEC,
        "datasets.0.image_size=112",
        "datasets.0.test=photo",
        "datasets.0.model={ arch = 'resnet18.tv_in1k', frozen = true }",
        "datasets.0.train={ steps = 200, eval_every = 199 }",
        data=real_data("pacs-sample"),
    )

    assert query(study, "SELECT max(ood_score) AS best FROM checkpoints").best[0] > 0.6  # of 1/7
