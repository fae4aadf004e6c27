"""Write a share of a dataset in its real layout, with the weights that every side starts from.

    python benchmarks/speed/samples.py {mnist,pacs,civilcomments} SHARE FOLDER [DATA]

The sample is real, and the weights pretrained, if DATA holds the dataset. Otherwise both are
generated, and nothing is downloaded. Prints which, and the mean tokens of a text, as JSON.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from oodbench.builtin.datasets.domainbed import PACS
from oodbench.builtin.datasets.mnist.files import MNIST, read_mnist
from oodbench.builtin.datasets.wilds.files import IDENTITIES
from oodbench.builtin.datasets.wilds.text import CivilComments

RNG = np.random.default_rng(0)
COMMENTS = "all_data_with_identities.csv"
UNUSED_SCORES = "identity_any severe_toxicity obscene threat insult identity_attack sexual_explicit"


def mnist(share, folder, real):
    shapes = RNG.integers(0, 200, (10, 7, 7), np.uint8).repeat(4, 1).repeat(4, 2)
    target = folder / MNIST.folder
    target.mkdir(parents=True)
    for part, size in (("train", 60_000), ("t10k", 10_000)):
        count = round(size * share)
        if real:
            images, digits = (array[:count] for array in read_mnist(real, part))
        else:
            digits = RNG.integers(10, size=count)
            images = shapes[digits] + RNG.integers(0, 56, (count, 28, 28), np.uint8)
        for name, array in (("images-idx3", images), ("labels-idx1", digits.astype(np.uint8))):
            header = np.array([2048 + array.ndim, *array.shape], ">u4")
            (target / f"{part}-{name}-ubyte").write_bytes(header.tobytes() + array.tobytes())
    return {}


def pacs(share, folder, real):
    import timm

    for domain, size in PACS.sizes.items():
        classes = sorted((real / "PACS" / domain).glob("*/")) if real else []
        files = [itertools.cycle(sorted(path.glob("[!.]*"))) for path in classes]
        for i in range(max(PACS.classes, round(size * share))):
            label = i % PACS.classes
            target = folder / "PACS" / domain / str(label) / f"{i}.jpg"
            target.parent.mkdir(parents=True, exist_ok=True)
            if real:
                source = next(files[label])
                target.with_suffix(source.suffix).symlink_to(source)
            else:
                coarse = Image.fromarray(RNG.integers(0, 128, (32, 32, 3), np.uint8) + 20 * label)
                coarse.resize((227, 227)).save(target)
    net = timm.create_model("resnet50.tv_in1k", pretrained=bool(real))
    timm.models.save_for_hf(net, folder / "resnet50", safe_serialization=True)
    # Where torchvision looks before it downloads, if TORCH_HOME is this folder.
    (folder / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(net.state_dict(), folder / "hub" / "checkpoints" / "resnet50-0676ba61.pth")
    return {}


def civilcomments(share, folder, real):
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if real:
        name = "distilbert/distilbert-base-uncased"
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        net = hf.AutoModelForSequenceClassification.from_pretrained(name)
        pool = pd.read_csv(real / CivilComments.source.folder / COMMENTS, index_col=0)
    else:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(2000))]
        tokenizer = hf.DistilBertTokenizer(vocab={word: i for i, word in enumerate(words)})
        net = hf.DistilBertForSequenceClassification(hf.DistilBertConfig())
        pool = generated_comments(words[5:])
    for part in (tokenizer, net):
        part.save_pretrained(folder / "distilbert-base-uncased")
    # Evenly spaced by length, so that a few comments are as long as all of them.
    pool = pool.sort_values("comment_text", key=lambda texts: texts.str.len(), kind="stable")
    parts = []
    for split, (_, size) in CivilComments.splits.items():
        count, rows = round(size * share), pool[pool.split == split]
        parts.append(rows.iloc[((np.arange(count) + 0.5) * len(rows) / count).astype(int)])
    sample = pd.concat(parts).sample(frac=1, random_state=0).reset_index(drop=True)
    target = folder / CivilComments.source.folder
    target.mkdir()
    sample.to_csv(target / COMMENTS)
    (target / "RELEASE_v1.0.txt").touch()
    ids = tokenizer(list(sample.comment_text), truncation=True, max_length=300)["input_ids"]
    return {"tokens": np.mean([len(text) for text in ids])}


def generated_comments(words, count=5000):
    """As in the real ones, the mean is about 83 tokens, and the longest of 16 about 210."""
    lengths = np.ceil(RNG.gamma(1.9, 43, count)).astype(int)
    toxic = RNG.random(count) < 0.11
    vocabularies = (np.array(words[:1500]), np.array(words))
    texts = [
        " ".join(RNG.choice(vocabularies[int(bad)], length))
        for bad, length in zip(toxic, lengths, strict=True)
    ]
    columns = {"comment_text": texts, "split": RNG.choice(list(CivilComments.splits), count)}
    mentions = {name: 1.0 * (RNG.random(count) < 0.2) for name in IDENTITIES}
    unused = dict.fromkeys(UNUSED_SCORES.split(), 0.0)
    return pd.DataFrame(columns | {"toxicity": 1.0 * toxic} | mentions | unused)


WRITERS = {
    "mnist": (MNIST, mnist),
    "pacs": (PACS.source, pacs),
    "civilcomments": (CivilComments.source, civilcomments),
}

if __name__ == "__main__":
    name, share, folder, *data = sys.argv[1:]
    source, write = WRITERS[name]
    real = Path(data[0]).resolve() if data and not source.missing(Path(data[0])) else None
    torch.manual_seed(0)
    print(json.dumps(write(float(share), Path(folder), real) | {"real": bool(real)}))
