"""WILDS's two text folders in miniature, and models small enough to train in a test."""

import csv
import random

IDENTITIES = "male female LGBTQ christian muslim other_religions black white".split()  # noqa: SIM905
STARS = ["awful", "poor", "fair", "good", "superb"]
WORDS = [*STARS, "kind", "rude", "it", "is", "na", "[", "]", "sep"]
AWKWARD = ["NA", "", 'it is\n"fair",\r\nit is', "null", " 007 ", "naïve 🙂"]


def write_csv(path, rows, **how):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **how).writerows(rows)


def amazon(raw, users=72):
    """Write reviews whose last word gives the stars, and return the texts of all of them."""
    draw = random.Random(0).random
    header = "reviewerID asin overall reviewTime unixReviewTime reviewText summary verified"
    reviews, splits = [], []
    for user in range(users):
        for number in range(4 + user % 9):
            stars = int(5 * draw())
            text = "it is " * int(4 * draw()) + STARS[stars]
            middle = [stars + 1.0, "01 5, 2017", 1483574400, text, "Fine", True]
            reviews.append([f"U{user}", "B0", *middle, "Books", 2017])
            splits.append([[0, 0, 2, 0, 4, -1][number % 6], 1, 3][user % 3])
    for review, text in zip(reviews[-len(AWKWARD) :], AWKWARD, strict=True):
        review[5] = text
    folder = raw / "amazon_v2.1"
    table = [[*header.split(), "category", "reviewYear"], *reviews]
    write_csv(folder / "reviews.csv", table, quoting=csv.QUOTE_NONNUMERIC)
    write_csv(folder / "splits" / "user.csv", [["split"], *([split] for split in splits)])
    (folder / "RELEASE_v2.1.txt").touch()
    return [review[5] for review in reviews]


def civilcomments(raw, rows=600, never=None):
    """Write comments whose last word gives the label. No toxic test one mentions `never`."""
    draw = random.Random(1).random
    others = "identity_any severe_toxicity obscene threat insult identity_attack sexual_explicit"
    table = [["", "comment_text", "split", "toxicity", *IDENTITIES, *others.split()]]
    for row in range(rows):
        split, toxicity = ["train", "val", "test"][row % 3], [0, 0.49, 0.5, 0.9][int(4 * draw())]
        scores = {name: [0, "", 0.49, 0, 0.5, 1][int(6 * draw())] for name in IDENTITIES}
        if never and split == "test" and toxicity >= 0.5:
            scores[never] = 0
        text = "it is " * int(4 * draw()) + ("rude" if toxicity >= 0.5 else "kind")
        text = AWKWARD[row] if row < len(AWKWARD) else text
        table.append([row, text, split, toxicity, *scores.values(), *[0] * 7])
    folder = raw / "civilcomments_v1.0"
    write_csv(folder / "all_data_with_identities.csv", table)
    (folder / "RELEASE_v1.0.txt").touch()


def guesses(targets, classes):
    """Return predictions that are right about four times in five."""
    draw = random.Random(2).random
    return [(int(target) + (draw() < 0.2)) % classes for target in targets]


def save_tokenizer(folder):
    """Save a tokenizer for `WORDS`, and return its size."""
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, do_lower_case=True).save_pretrained(folder)
    return len(tokens)


def save_model(folder, kind="bert", seed=0):
    """Save a random model of one of several families, with a tokenizer for `WORDS`."""
    import torch
    import transformers

    words = save_tokenizer(folder)
    usual = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = {
        "bert": {"intermediate_size": 16, "max_position_embeddings": 256, "initializer_range": 0.2},
        "distilbert": {"hidden_dim": 16},
        "roberta": {"intermediate_size": 16, "pad_token_id": 0},
        "gpt2": {"bos_token_id": 2, "eos_token_id": 3},
        "t5": {"d_ff": 16, "num_decoder_layers": 1, "eos_token_id": 3, "decoder_start_token_id": 0},
        "bart": {"decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
        | {"eos_token_id": 3, "pad_token_id": 0},
        "xlnet": {"d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 16, "pad_token_id": 0},
    }[kind]
    config = transformers.AutoConfig.for_model(kind, vocab_size=words, **usual, **settings)
    torch.manual_seed(seed)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder
