"""Image models from `transformers`, and adapters, on tiny random models of each architecture."""

import copy
import shutil
import socket
import ssl

import numpy as np
import pytest
import torch
from harness import run_spec
from images.miniatures import save_encoder, write_folders, write_tiny_resnet
from safetensors.torch import load_file

from oodbench.api import Array, Binary, Classification, UserError
from oodbench.builtin.models.huggingface.model import Transformers
from oodbench.builtin.models.vision import Timm
from oodbench.store import query

X = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
TASK = Classification(shape=(3, 16, 16), outputs=2, class_names=("good_it", "poor"))


def outputs(model, task=TASK, x=X):
    return model.build(task).eval()(model.encode(Array(x)).read(np.arange(len(x))))


def exported(model, net, folder):
    module, examples = model.portable(net, Array(X), folder)
    free = [{0: torch.export.Dim.DYNAMIC}]
    return torch.export.export(module.eval(), examples, dynamic_shapes=free).module()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", ["vit", "dinov2", "resnet"])
def test_features_are_what_the_librarys_classifier_reads(tmp_path, kind, frozen):
    from transformers import AutoModelForImageClassification

    model = Transformers(arch=str(save_encoder(tmp_path, kind)), frozen=frozen)
    net = model.build(TASK).eval()
    peer = AutoModelForImageClassification.from_pretrained(tmp_path)
    last = peer.classifier[-1] if kind == "resnet" else peer.classifier
    last.load_state_dict(net.head.state_dict())

    ours = net(model.encode(Array(X)).read(np.arange(3)))

    torch.testing.assert_close(ours, peer((X - 0.25) / 0.5).logits)
    assert len(net.taps) == (0 if frozen else 2)


@pytest.mark.parametrize("kind", ["vit", "vit_mae", "clip"])
def test_an_encoder_takes_another_size_and_grey_images(tmp_path, kind):
    model = Transformers(arch=str(save_encoder(tmp_path, kind)))

    assert outputs(
        model, Classification(shape=(1, 32, 32), outputs=5), torch.rand(2, 1, 32, 32)
    ).shape == (2, 5)


def test_without_a_saved_processor_the_architectures_own_normalises(tmp_path):
    (save_encoder(tmp_path, "vit") / "preprocessor_config.json").unlink()

    assert Transformers(arch=str(tmp_path)).build(TASK).features.mean.unique().item() == 0.5


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_new_head_gives_the_models_own_zero_shot_logits(tmp_path, kind, frozen):
    from transformers import AutoModel, AutoTokenizer

    arch = str(save_encoder(tmp_path, kind))
    model = Transformers(arch=arch, frozen=frozen, prompt="it is {}")
    texts = AutoTokenizer.from_pretrained(arch)(
        ["it is good it", "it is poor"], padding="max_length", max_length=8, return_tensors="pt"
    )
    peer = AutoModel.from_pretrained(arch)(texts.input_ids, (X - 0.25) / 0.5, texts.attention_mask)
    expected = peer.logits_per_image.diff()  # SigLIP adds one bias to all

    torch.testing.assert_close(outputs(model).diff(), expected)
    binary = Binary(shape=TASK.shape, class_names=TASK.class_names)
    torch.testing.assert_close(outputs(model, binary), expected)
    assert not torch.allclose(
        outputs(model.model_copy(update={"zero_shot": False})).diff(), expected
    )
    assert not any("text" in name for name in model.build(TASK).state_dict())


@pytest.mark.parametrize("kind", ["dinov2", "clip", "timm vit", "timm resnet"])
def test_adapters_start_as_the_model_and_only_they_and_the_head_train(tmp_path, kind):
    if kind == "timm resnet":
        write_tiny_resnet(tmp_path)
        plain = Timm(arch=str(tmp_path), batch_norm="frozen")
    elif kind == "timm vit":
        plain = Timm(arch=str(save_timm_vit(tmp_path)))
    else:
        plain = Transformers(arch=str(save_encoder(tmp_path, kind)))
    model = plain.model_copy(update={"lora": 2})
    net = copy.deepcopy(model.build(TASK))
    torch.testing.assert_close(net.eval().features(X), plain.build(TASK).eval().features(X))
    before = copy.deepcopy(net.state_dict())

    optimizer = torch.optim.Adam(net.train().parameters(), 0.01)
    for _ in range(2):
        net(X).square().sum().backward()
        optimizer.step()

    moved = {name for name, value in net.state_dict().items() if not value.equal(before[name])}
    assert moved == {name for name in before if "lora_" in name or name.startswith("head.")}
    assert len(moved) > 4


@pytest.mark.parametrize(
    ("kind", "settings"), [("dinov2", {"frozen": True}), ("clip", {"lora": 2})]
)
def test_the_exported_program_is_the_network(tmp_path, kind, settings):
    model = Transformers(arch=str(save_encoder(tmp_path, kind)), **settings)
    net = model.build(TASK).eval()
    for name, parameter in net.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter)

    expected = net(model.encode(Array(X)).read(np.arange(3)))

    torch.testing.assert_close(exported(model, net, tmp_path)(X), expected)


@pytest.mark.parametrize("algorithm", ["erm", "lp-ft"])
def test_a_study_trains_clips_adapters_from_a_zero_shot_head_and_nothing_else(tmp_path, algorithm):
    write_folders(tmp_path / "own", classes=["good", "poor"])
    arch = save_encoder(tmp_path / "clip", "clip")
    spec = f"""
    seeds = [0]
    search.name = "none"
    optimizers = [{{ name = "adamw", lr = 0.01 }}]
    algorithms = [{{ name = "{algorithm}" }}]
    [[datasets]]
    name = "image-folder"
    path = "own"
    test = "c"
    image_size = 16
    model = {{ name = "transformers", arch = "clip", lora = 2 }}
    train = {{ steps = 20, batch_size = 8, augment = "flip", layer_decay = 0.8 }}
    """

    study = run_spec(tmp_path, spec)

    assert query(study, "SELECT max(ood_score) AS best FROM checkpoints").best[0] == 1
    trained = load_file(next(study.glob("trials/*/weights.safetensors")))
    for name, value in load_file(arch / "model.safetensors").items():
        if name.startswith("vis"):
            place = f"features.backbone.model.{name}"
            adapted = ".base_layer.".join(place.rsplit(".", 1))
            assert torch.equal(trained.get(place, trained.get(adapted)), value)
    assert any(value.any() for name, value in trained.items() if "lora_B" in name)


def test_an_image_model_refuses_text_and_two_channels(tmp_path):
    model = Transformers(arch=str(save_encoder(tmp_path, "vit")))

    with pytest.raises(UserError, match="does not read text"):
        model.build(Classification(shape=(), outputs=2))
    with pytest.raises(UserError, match="takes 3 channels, and these images have 2"):
        model.build(Classification(shape=(2, 16, 16), outputs=2))


def test_once_built_dinov2_needs_no_network(real_data, cache, monkeypatch):
    real_data("pacs-sample")  # where that is set, the hub is in reach
    model = Transformers(arch="facebook/dinov2-small")
    task, x = Classification(shape=(3, 28, 28), outputs=2), torch.rand(1, 3, 28, 28)
    first = model.build(task).eval().features(x)
    shutil.rmtree(cache)
    for owner, name in ((socket.socket, "connect"), (ssl.SSLSocket, "send")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("The network was used."))

    assert torch.equal(model.build(task).eval().features(x), first)


def save_timm_vit(folder):
    import timm

    arguments = {"img_size": 16, "patch_size": 8, "depth": 2}
    net = timm.create_model("test_vit", **arguments)
    net.pretrained_cfg["input_size"] = (3, 16, 16)
    timm.models._hub.save_for_hf(net, folder, model_args=arguments, safe_serialization=True)
    return folder
