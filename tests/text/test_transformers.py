import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import run_spec
from hypothesis import given
from hypothesis import strategies as st
from text import miniatures

from oodbench.api import Classification, UserError
from oodbench.builtin.models.huggingface import hub
from oodbench.builtin.models.huggingface.model import Transformers
from oodbench.data.text import Texts
from oodbench.data.text.tokens import plan_passes
from oodbench.store import query

TASK = Classification(shape=(), outputs=3)
TEXTS = ["good", "it is " * 90 + "poor", "", "it is fair", "it is " * 88, "rude it is", "kind"]


def batch_of(model, texts):
    return model.encode(Texts(texts)).read(np.arange(len(texts)))


def words_of(model, texts):
    tokens, tokenizer = model.encode(Texts(texts)), hub.load_tokenizer(model.arch)
    ids = tokens.load(np.arange(len(texts)), None)
    return [tokenizer.convert_ids_to_tokens(row.tolist()) for row in ids]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=7), st.integers(0, 80))
def test_passes_hold_every_row_once_and_no_other_cut_is_cheaper(lengths, cost):
    def total(parts):
        return sum(cost + len(part) * max(part) for part in parts)

    passes, inner = plan_passes(np.array(lengths), cost), range(1, len(lengths))
    cuts = (cut for n in range(len(lengths)) for cut in itertools.combinations(inner, n))

    assert sorted(np.concatenate(passes)) == list(range(len(lengths)))
    least = min(total(np.split(np.sort(lengths), cut)) for cut in cuts)
    assert total([np.array(lengths)[rows] for rows in passes]) == least


def test_short_texts_are_not_padded_to_a_long_one(tiny_bert):
    batch = batch_of(Transformers(arch=str(tiny_bert)), TEXTS)
    assert [tuple(ids.shape) for ids, _ in batch.passes] == [(2, 183), (5, 5)]


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_loss_and_gradients_equal_the_librarys_on_the_padded_batch(tmp_path, kind):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = Transformers(arch=str(miniatures.save_model(tmp_path, kind)), max_tokens=200)
    net, y = model.build(TASK).eval(), torch.arange(len(TEXTS)) % 3
    torch.nn.init.normal_(net.head.weight, std=30)  # so that every text has its own loss
    peer = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    peer.load_state_dict(
        net.features.backbone.state_dict() | net.head.state_dict(prefix="classifier.")
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    padded = tokenizer(TEXTS, padding="max_length", max_length=200, return_tensors="pt")

    ours = F.cross_entropy(net(batch_of(model, TEXTS)), y)
    theirs = peer(padded.input_ids, padded.attention_mask, labels=y).loss
    (ours + theirs).backward()

    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    for name, parameter in net.features.backbone.named_parameters():
        expected = peer.get_parameter(name).grad
        torch.testing.assert_close(parameter.grad, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2", "t5", "xlnet"])
def test_a_texts_features_do_not_depend_on_the_rest_of_its_batch(tmp_path, kind, frozen):
    model = Transformers(arch=str(miniatures.save_model(tmp_path, kind)), frozen=frozen)
    net, batch = model.build(TASK).eval(), batch_of(model, TEXTS)

    together = net.features(batch)
    alone = torch.cat([net.features(batch[row : row + 1]) for row in range(len(TEXTS))])

    torch.testing.assert_close(together, alone, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(together[3:4], net.features(batch_of(model, TEXTS[3:4])))
    assert len(together.unique(dim=0)) == len(TEXTS)
    assert net.head(together).shape == (len(TEXTS), 3)


def test_text_that_looks_like_something_else_is_tokenised_as_text(tiny_bert):
    assert words_of(Transformers(arch=str(tiny_bert)), ["NA", "", "[SEP]"]) == [
        ["[CLS]", "na", "[SEP]"],
        ["[CLS]", "[SEP]"],
        ["[CLS]", "[", "sep", "]", "[SEP]"],
    ]


def test_an_end_token_within_a_text_does_not_end_it(tmp_path):
    miniatures.save_model(tmp_path, "t5")
    edit_config(tmp_path, eos_token_id=5)  # "awful"
    assert words_of(Transformers(arch=str(tmp_path)), ["it awful is"]) == [
        ["[CLS]", "it", "is", "awful"]
    ]


@pytest.mark.parametrize(("asked", "kept"), [(10, 10), (512, 256)])
def test_texts_are_cut_at_the_lower_of_the_setting_and_the_models_limit(tiny_bert, asked, kept):
    [words] = words_of(Transformers(arch=str(tiny_bert), max_tokens=asked), ["it " * 999])
    assert (len(words), words[-1]) == (kept, "[SEP]")


def test_robertas_positions_start_after_its_padding_token(tmp_path):
    model = Transformers(arch=str(miniatures.save_model(tmp_path, "roberta")))
    batch = batch_of(model, ["it " * 999])

    assert batch.passes[0][0].shape == (1, 511)
    assert model.build(TASK)(batch).shape == (1, 3)


def test_texts_are_tokenised_once_and_evaluated_longest_first(tiny_bert, monkeypatch):
    model = Transformers(arch=str(tiny_bert))
    model.encode(Texts(TEXTS))
    monkeypatch.setattr(type(hub.load_tokenizer(model.arch)), "__call__", None)

    assert model.encode(Texts(TEXTS)).order(np.array([0, 1, 2, 3])).tolist() == [1, 3, 0, 2]


def test_a_fingerprint_knows_where_one_text_ends():
    assert Texts(["ab", "c"]).fingerprint != Texts(["a", "bc"]).fingerprint


def test_a_folder_that_is_rewritten_gets_new_tokens_and_features(tmp_path):
    from transformers import BertTokenizer

    model = Transformers(arch=str(miniatures.save_model(tmp_path)), frozen=True)
    before = batch_of(model, TEXTS)
    miniatures.save_model(tmp_path, seed=1)
    assert not torch.allclose(batch_of(model, TEXTS), before)

    model = Transformers(arch=str(tmp_path))
    assert words_of(model, ["GOOD"])[0][1] == "good"
    BertTokenizer.from_pretrained(tmp_path, do_lower_case=False).save_pretrained(tmp_path)
    assert words_of(model, ["GOOD"])[0][1] == "[UNK]"


def test_only_a_pretrained_model_starts_from_the_saved_weights(tiny_bert):
    from safetensors.torch import load_file

    saved = load_file(tiny_bert / "model.safetensors")["embeddings.word_embeddings.weight"]
    for pretrained in (True, False):
        torch.manual_seed(1)
        net = Transformers(arch=str(tiny_bert), pretrained=pretrained).build(TASK)
        assert torch.equal(net.features.backbone.get_input_embeddings().weight, saved) == pretrained
        assert all(module.training for module in net.modules())


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "configuration of"),
        (lambda folder: (folder / "model.safetensors").unlink(), "weights of"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"half"), "weights of"),
        (lambda folder: [path.unlink() for path in folder.glob("tok*")], "no vocabulary"),
        (lambda folder: edit_config(folder, num_hidden_layers=2), "would be random"),
        (lambda folder: edit_config(folder, intermediate_size=8), "would be random"),
    ],
)
def test_an_incomplete_folder_is_refused_and_never_filled_at_random(
    tiny_bert, tmp_path, damage, message
):
    folder = shutil.copytree(tiny_bert, tmp_path / "model")
    damage(folder)
    model = Transformers(arch=str(folder))

    with pytest.raises(UserError, match=message):
        model.build(TASK)(batch_of(model, TEXTS))


def test_a_models_own_code_is_not_run(tiny_bert, tmp_path):
    folder = shutil.copytree(tiny_bert, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})

    with pytest.raises(UserError, match="code of its own"):
        Transformers(arch=str(folder)).build(TASK)
    assert not (tmp_path / "ran").exists()


def test_images_are_refused(tiny_bert):
    with pytest.raises(UserError, match="needs text"):
        Transformers(arch=str(tiny_bert)).build(Classification(shape=(3, 8, 8), outputs=2))


def test_a_frozen_model_trains_only_its_head_at_a_rate_that_suits_it(wilds, tiny_bert, tmp_path):
    from safetensors.torch import load_file

    study = run_spec(
        tmp_path,
        f"""
        datasets = [{{ name = "civilcomments", model = {{ arch = "{tiny_bert}", frozen = true }} }}]
        optimizers = [{{ name = "adam" }}]
        algorithms = [{{ name = "erm" }}]
        search.name = "none"
        seeds = [0]
        """,
        "datasets.0.train.epochs=20",
        data=wilds,
    )

    assert (
        query(study, "SELECT max(id_score) AS best FROM checkpoints").best[0] > 0.8
    )  # chance: 0.5
    [weights] = study.rglob("weights.safetensors")
    assert set(load_file(weights)) == {"head.weight", "head.bias"}


@pytest.mark.parametrize("frozen", [False, True])
def test_a_hub_model_that_was_built_once_needs_no_network(real_data, monkeypatch, frozen):
    import socket
    import ssl

    real_data("wilds-sample")  # where that is set, the hub is in reach
    model = Transformers(arch="google/bert_uncased_L-2_H-128_A-2", frozen=frozen)
    model.build(TASK)(batch_of(model, TEXTS))
    for owner, name in (
        (socket.socket, "connect"),
        (socket.socket, "send"),
        (ssl.SSLSocket, "send"),
    ):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("The network was used."))

    assert model.build(TASK)(batch_of(model, ["New text."])).shape == (1, 3)
