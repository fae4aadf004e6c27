"""Plain PyTorch loops that do the peers' work, and use nothing of oodbench.

    python benchmarks/speed/plain.py LOOP DATA SETTINGS_AS_JSON [bf16]

Each checkpoint adds its accuracies to `results.jsonl`.
"""

import itertools
import json
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, random_split

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AUTOCAST = sys.argv[4:] == ["bf16"]


def forward(net, *inputs, **named):
    with torch.autocast(DEVICE, torch.bfloat16, AUTOCAST):
        return net(*inputs, **named)


def record(method, id_accuracy, ood_accuracy):
    with Path("results.jsonl").open("a") as file:
        print(json.dumps({"method": method, "id": id_accuracy, "ood": ood_accuracy}), file=file)


def loader(dataset, batch_size, workers, **options):
    """On one core, worker processes would only add the cost of passing batches."""
    workers = workers if DEVICE == "cuda" else 0
    return DataLoader(
        dataset, batch_size, num_workers=workers, persistent_workers=workers > 0, **options
    )


@torch.no_grad()
def accuracy(predict, batches):
    hits = [(predict(x.to(DEVICE)).argmax(1).cpu() == y) for x, y in batches]
    return torch.cat(hits).float().mean().item()


def slope(loss, logits, y):
    """IRM's gradient in a scale on the logits, by double backward."""
    scale = torch.ones((), device=DEVICE, requires_grad=True)
    return torch.autograd.grad(loss(logits * scale, y), scale, create_graph=True)[0]


def read_digits(data, part):
    def read(name, header):
        content = (data / "MNIST" / "raw" / f"{part}-{name}-ubyte").read_bytes()
        return torch.frombuffer(bytearray(content[header:]), dtype=torch.uint8)

    return read("images-idx3", 16).view(-1, 28, 28), read("labels-idx1", 8)


def colored(images, digits, flip):
    y = (digits < 5) ^ (torch.rand(len(digits)) < 0.25)
    color = y ^ (torch.rand(len(digits)) < flip)
    return torch.stack([~color, color], 1)[..., None, None] * images[:, None] / 255, y


def domainbed(net, domains, test, batch, lr, method, steps, eval_every, anneal=None):
    """Draw a batch from each training domain, and score both parts of every domain."""
    torch.backends.cudnn.deterministic = True
    parts = [random_split(d, [len(d) - len(d) // 5, len(d) // 5]) for d in domains]
    seen = [i for i in range(len(domains)) if i != test]
    feeds = [
        loader(inside, batch, 8, sampler=RandomSampler(inside, True, batch * steps))
        for inside, _ in (parts[i] for i in seen)
    ]
    scored = [[loader(part, 64, 8) for part in pair] for pair in parts]
    norms = [module for module in net.modules() if isinstance(module, nn.BatchNorm2d)]
    net.to(DEVICE)
    for step, batches in enumerate(zip(*feeds, strict=True)):
        if step in (0, anneal):
            adam = torch.optim.Adam(net.parameters(), lr)
        net.train()
        for norm in norms:
            norm.eval()
        x, y = (torch.cat(values).to(DEVICE) for values in zip(*batches, strict=True))
        logits = forward(net, x).float()
        loss = F.cross_entropy(logits, y)
        if method == "irm":
            penalties = [
                slope(F.cross_entropy, z[::2], t[::2]) * slope(F.cross_entropy, z[1::2], t[1::2])
                for z, t in zip(logits.split(batch), y.split(batch), strict=True)
            ]
            loss = loss + (100 if step >= anneal else 1) * torch.stack(penalties).mean()
        adam.zero_grad()
        loss.backward()
        adam.step()
        loss.item()
        if step % eval_every == 0:
            net.eval()
            scores = [[accuracy(partial(forward, net), part) for part in pair] for pair in scored]
            record(method, fmean(scores[i][1] for i in seen), scores[test][0])


def colored_mnist(data, **settings):
    both = zip(read_digits(data, "train"), read_digits(data, "t10k"), strict=True)
    images, digits = map(torch.cat, both)
    order, domains = torch.randperm(len(digits)), []
    for i, flip in enumerate((0.1, 0.2, 0.9)):
        x, y = colored(images[order[i::3]], digits[order[i::3]], flip)
        domains.append(TensorDataset(x, y.long()))
    net = nn.Sequential()
    for inputs, width, stride in ((2, 64, 1), (64, 128, 2), (128, 128, 1), (128, 128, 1)):
        net.extend([nn.Conv2d(inputs, width, 3, stride, 1), nn.ReLU(), nn.GroupNorm(8, width)])
    net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 2)])
    domainbed(net, domains, test=2, batch=64, lr=1e-3, **settings)


def pacs(data, **settings):
    import timm
    import torchvision.transforms as T
    from torchvision.datasets import ImageFolder

    finish = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    vary = [T.RandomResizedCrop(224, (0.7, 1)), T.RandomHorizontalFlip()]
    vary += [T.ColorJitter(0.3, 0.3, 0.3, 0.3), T.RandomGrayscale()]
    domains = [
        ImageFolder(folder, T.Compose((vary if i else [T.Resize((224, 224))]) + finish))
        for i, folder in enumerate(sorted((data / "PACS").iterdir()))
    ]
    net = timm.create_model(f"local-dir:{data / 'resnet50'}", pretrained=True, num_classes=7)
    domainbed(net, domains, test=0, batch=32, lr=5e-5, **settings)


def civilcomments(data, epochs):
    """As in WILDS: fp32, and every text tokenised when it is drawn and padded to the limit."""
    import pandas as pd
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(data / "distilbert-base-uncased")
    net = hf.AutoModelForSequenceClassification.from_pretrained(data / "distilbert-base-uncased")
    net.to(DEVICE)

    def collate(rows):
        texts, labels = zip(*rows, strict=True)
        x = tokenizer(list(texts), padding="max_length", truncation=True, max_length=300)
        return torch.tensor([x["input_ids"], x["attention_mask"]]), torch.tensor(labels).long()

    def predict(x):
        return forward(net, input_ids=x[0], attention_mask=x[1]).logits.float()

    table = pd.read_csv(data / "civilcomments_v1.0" / "all_data_with_identities.csv")
    batches = {}
    for split, rows in table.groupby("split"):
        pairs = list(zip(rows.comment_text, (rows.toxicity >= 0.5).tolist(), strict=True))
        batches[split] = loader(pairs, 16, 1, shuffle=split == "train", collate_fn=collate)
    groups = [
        {"params": [p for p in net.parameters() if (p.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, 0.01), (False, 0.0))
    ]
    adamw = torch.optim.AdamW(groups, 1e-5)
    schedule = hf.get_linear_schedule_with_warmup(adamw, 0, epochs * len(batches["train"]))
    for _ in range(epochs):
        net.train()
        for x, y in batches["train"]:
            loss = F.cross_entropy(predict(x.to(DEVICE)), y.to(DEVICE))
            adamw.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            adamw.step()
            schedule.step()
            loss.item()
        net.eval()
        record("erm", accuracy(predict, batches["val"]), accuracy(predict, batches["test"]))


def inference(data, steps, anneal, solver_steps):
    """ERM, IRM, EIIL, REIIL and REI-WERM on CMNIST, one after another: 26 trainings."""
    images, digits = read_digits(data, "train")
    images, cut = images[:, ::2, ::2], len(digits) * 5 // 6
    parts = ((slice(0, cut, 2), 0.2), (slice(1, cut, 2), 0.1), (slice(cut, None), 0.9))
    *given, test = (
        [values.float().to(DEVICE) for values in colored(images[rows], digits[rows], flip)]
        for rows, flip in parts
    )
    x, y = map(torch.cat, zip(*given, strict=True))
    bce = F.binary_cross_entropy_with_logits

    def train(method, envs, penalised=False):
        layers = [nn.Linear(*shape) for shape in itertools.pairwise((392, 390, 390, 1))]
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        first, second, head = layers
        net = nn.Sequential(nn.Flatten(), first, nn.ReLU(), second, nn.ReLU(), head, nn.Flatten(0))
        adam = torch.optim.Adam(net.to(DEVICE).parameters(), 4.898536566546834e-4)
        for step in range(steps):
            outputs = [(forward(net, inputs).float(), labels) for inputs, labels in envs]
            loss = torch.stack([bce(*pair) for pair in outputs]).mean()
            loss = loss + 0.00110794568 * sum(p.square().sum() for p in net.parameters())
            if penalised:
                weight = 91257.18613115903 if step >= anneal else 1
                penalty = torch.stack([slope(bce, *pair) for pair in outputs]).square().mean()
                loss = (loss + weight * penalty) / weight
            adam.zero_grad()
            loss.backward()
            adam.step()
            if step % 100 == 0 or step == steps - 1:
                with torch.no_grad():
                    record(method, None, ((net(test[0]) > 0) == test[1]).float().mean().item())
        return net

    def infer(rounds):
        sides = [(x, y)]
        for _ in range(1 + rounds):
            logits = train("reference", sides[:1])(x).detach()
            side = split_by_autograd(logits, y, torch.randn_like(y), 0.01, solver_steps)
            sides = [(x[rows], y[rows]) for rows in sorted((side, ~side), key=lambda s: -s.sum())]
        return sides

    train("erm", [(x, y)])
    train("irm", given, penalised=True)
    train("eiil", infer(0), penalised=True)
    train("reiil", infer(9), penalised=True)
    train("rei-werm", infer(9))


def split_by_autograd(logits, labels, start, lr, steps):
    """The published environment inference: Adam on soft assignments, by double backward."""
    scale, u = logits.new_ones((), requires_grad=True), start.clone().requires_grad_()
    losses = F.binary_cross_entropy_with_logits(scale * logits, labels, reduction="none")
    adam = torch.optim.Adam([u], lr)
    for _ in range(steps):
        risks = [(losses * q).mean() for q in (u.sigmoid(), 1 - u.sigmoid())]
        slopes = [torch.autograd.grad(risk, scale, create_graph=True)[0] for risk in risks]
        adam.zero_grad()
        (-torch.stack(slopes).square().mean()).backward(retain_graph=True)
        adam.step()
    return u.detach() > 0


def tuned(data, hidden, steps, batch_size, eval_every, trials):
    """Optuna's default search over Adam's settings, once for each seed's rows."""
    import optuna

    def train(trial, rows):
        x, y = map(torch.cat, zip(*rows["train"], strict=True))
        widths, net = [x.shape[1], *hidden], nn.Sequential()
        for shape in itertools.pairwise(widths):
            net.extend([nn.Linear(*shape), nn.ReLU()])
        net.append(nn.Linear(widths[-1], int(y.max()) + 1)).to(DEVICE)
        x, y, best = x.to(DEVICE), y.to(DEVICE), (0.0, 0.0)
        drawn = {name: trial.suggest_float(name, *ends, log=True) for name, ends in ranges.items()}
        betas = 1 - drawn.pop("1 - beta1"), 1 - drawn.pop("1 - beta2")
        adam = torch.optim.Adam(net.parameters(), betas=betas, **drawn)
        for step in range(steps):
            picked = torch.randint(len(y), (batch_size,), device=DEVICE)
            loss = F.cross_entropy(net(x[picked]), y[picked])
            adam.zero_grad()
            loss.backward()
            adam.step()
            if step % eval_every == 0:
                val, test = ([accuracy(net, [part]) for part in rows[k]] for k in ("val", "test"))
                best = max(best, (fmean(val), fmean(test)), key=lambda scores: scores[0])
        trial.set_user_attr("test", best[1])
        return best[0]

    ranges = {"lr": (1e-4, 0.1), "weight_decay": (1e-6, 1e-2), "eps": (1e-8, 1e-3)}
    ranges |= {"1 - beta1": (0.01, 0.5), "1 - beta2": (1e-4, 0.1)}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    for seed, rows in enumerate(torch.load(data / "rows.pt")):
        sampler = optuna.samplers.TPESampler(seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.optimize(partial(train, rows=rows), trials)
        record("erm", study.best_value, study.best_trial.user_attrs["test"])


if __name__ == "__main__":
    every = (colored_mnist, pacs, civilcomments, inference, tuned)
    loops = {loop.__name__: loop for loop in every}
    torch.manual_seed(0)
    loops[sys.argv[1]](Path(sys.argv[2]), **json.loads(sys.argv[3]))
