"""Pairs of texts, tokenizers that do not fit their models, and what a text step does on a GPU."""

import json

import numpy as np
import pytest
import torch
from device.simulated import SimulatedDevice
from text import miniatures

from oodbench.api import Classification, UserError
from oodbench.api.text import Texts
from oodbench.builtin.models.huggingface.model import Transformers

TASK = Classification(shape=(), outputs=3)
FIRST, SECOND = ["it is good", "poor", ""], ["fair", "it is it is rude", "kind"]


def outputs(model, net, texts):
    return net(model.encode(texts).read(np.arange(len(texts))))


def through_export(model, net, texts, folder, *columns):
    from transformers import AutoTokenizer

    module, _ = model.portable(net, texts, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    x = tokenizer(*columns, padding=True, return_tensors="pt")
    return module(x.input_ids, x.attention_mask)


def bare_tokenizer(folder, **special):
    """Replace the tokenizer by one that adds no token to a text, as GPT-2's and KoBART's."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    backend = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    backend.post_processor = None
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_pair_is_read_as_the_library_reads_it_with_its_segments(tiny_bert, tmp_path):
    from transformers import AutoTokenizer

    model, pairs = Transformers(arch=str(tiny_bert)), Texts(FIRST, second=SECOND)
    net = model.build(TASK).eval()
    padded = AutoTokenizer.from_pretrained(tiny_bert)(
        FIRST, SECOND, padding=True, return_tensors="pt"
    )

    expected = net.head(net.features.backbone(**padded).logits)

    assert padded.token_type_ids.any()
    torch.testing.assert_close(outputs(model, net, pairs), expected)
    torch.testing.assert_close(through_export(model, net, pairs, tmp_path, FIRST, SECOND), expected)


def test_a_pair_is_known_by_both_texts_and_by_where_they_part():
    pairs = Texts(["a b", "a", "a b", "a b"], second=["c", "b c", "d", "c"])
    keys = pairs.row_keys(np.arange(4)).tolist()

    assert [keys.index(key) for key in keys] == [0, 1, 2, 0]
    assert pairs.read(np.array([1])) == [("a", "b c")]
    assert len({Texts(["a"], second=second).fingerprint for second in (None, ["b"], ["c"])}) == 3


def test_a_tokenizer_without_a_separator_parts_a_pair_by_its_end_token(tmp_path):
    bare_tokenizer(miniatures.save_model(tmp_path, "gpt2"), eos_token="[SEP]")

    tokens = Transformers(arch=str(tmp_path)).encode(Texts(["awful"], second=["poor"]))

    assert tokens.load(np.arange(1), None)[0].tolist() == [5, 3, 6]


@pytest.mark.parametrize(
    ("kind", "special", "config"),
    [
        ("gpt2", {"pad_token": "<new>", "eos_token": "[SEP]"}, {}),
        ("gpt2", {"pad_token": "<new>"}, {"pad_token_id": 18}),
        ("bert", {"pad_token": "<new>"}, {"pad_token_id": 18}),
        ("bart", {"pad_token": "[PAD]"}, {}),
        ("t5", {"pad_token": "[PAD]", "eos_token": "[SEP]"}, {"eos_token_id": None}),
    ],
)
def test_padding_past_the_embeddings_and_a_missing_end_token_are_mended(
    tmp_path, kind, special, config
):
    bare_tokenizer(folder := miniatures.save_model(tmp_path / "model", kind), **special)
    edit_config(folder, **config)
    model, texts = Transformers(arch=str(folder)), Texts(SECOND)
    net = model.build(TASK).eval()

    alone = torch.cat([outputs(model, net, Texts([text])) for text in SECOND])

    assert len(alone.unique(dim=0)) == 3
    torch.testing.assert_close(outputs(model, net, texts), alone)
    torch.testing.assert_close(through_export(model, net, texts, tmp_path, SECOND), alone)


def test_a_word_past_the_embeddings_is_refused_before_training(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(miniatures.save_model(tmp_path))
    tokenizer.add_tokens(["novel"])
    tokenizer.save_pretrained(tmp_path)

    with pytest.raises(UserError, match="'novel', number 18, and the model only 18 embeddings"):
        Transformers(arch=str(tmp_path)).encode(Texts(["it is novel"]))


@pytest.mark.parametrize("kind", ["distilbert", "gpt2"])
def test_adapters_train_with_the_new_layers_and_nothing_else(tmp_path, kind):
    net = Transformers(arch=str(miniatures.save_model(tmp_path, kind)), lora=2).build(TASK)

    trained = {name for name, parameter in net.named_parameters() if parameter.requires_grad}

    new = ("lora_", "pre_classifier", "head.")
    assert trained == {name for name, _ in net.named_parameters() if any(w in name for w in new)}
    assert any("lora_" in name for name in trained)


@pytest.mark.parametrize("kind", ["distilbert", "gpt2", "roberta"])
def test_on_a_gpu_a_step_fetches_no_kernel_never_waits_and_avoids_cudnn(
    tmp_path, monkeypatch, kind
):
    edit_config(miniatures.save_model(tmp_path, kind), attn_implementation="someone/attention")
    monkeypatch.setattr(
        "transformers.modeling_utils.kernelize", lambda *_, **__: pytest.fail("ran")
    )
    model, cudnn = Transformers(arch=str(tmp_path)), []

    with SimulatedDevice() as device:
        net, tokens = model.build(TASK).cuda(), model.encode(Texts(SECOND))
        net.taps[0].register_forward_hook(
            lambda *_: cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        )
        uploads, waits = device.counts.uploads, device.counts.waits
        net(
            tokens.finish(tokens.load(np.arange(3), None), torch.device("cuda", 0))
        ).sum().backward()

    assert (device.counts.uploads - uploads, device.counts.waits - waits) == (1, 0)
    assert cudnn == [False]


def test_cached_tokens_need_no_tokenizer_until_its_files_change(tmp_path, monkeypatch):
    folder = miniatures.save_model(tmp_path)
    model, texts = Transformers(arch=str(folder)), Texts(FIRST)
    first = model.encode(texts)
    with monkeypatch.context() as patch:
        patch.delattr("oodbench.builtin.models.huggingface.hub.load_tokenizer")
        assert model.encode(texts).fingerprint == first.fingerprint

    bare_tokenizer(folder)

    assert (first.lengths[0], model.encode(texts).lengths[0]) == (5, 3)
