"""Tiny datasets in the benchmarks' real layouts. A class's images share a colour."""

import json

import numpy as np
import torch
from PIL import Image

BENCHMARKS = {
    "pacs": ("PACS", ["art_painting", "cartoon", "photo", "sketch"]),
    "vlcs": ("VLCS", ["Caltech101", "LabelMe", "SUN09", "VOC2007"]),
    "office-home": ("office_home", ["Art", "Clipart", "Product", "Real World"]),
    "terra-incognita": ("terra_incognita", [f"location_{n}" for n in (100, 38, 43, 46)]),
    "domain-net": (
        "domain_net",
        ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"],
    ),
}
NINE = ["00_dog", "01_bird", "02_wheeled vehicle", "08_fish"]
VARIANTS = ["original", "mixed_same", "mixed_rand", "mixed_next"]
VARIANTS += ["only_fg", "no_fg", "only_bg_b", "only_bg_t"]


def write_image(path, level=128, shape=(20, 24), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).integers(-20, 20, (*shape, 3))
    colour = np.array([level, 250 - level, 128])
    Image.fromarray((colour + noise).clip(0, 255).astype(np.uint8)).save(path)


def photograph(height, width, seed=0):
    """Return a picture with colour and with detail a few pixels wide."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 6, width // 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_folders(root, domains=("a", "b", "c"), classes=("dark", "light"), count=5):
    for d, domain in enumerate(domains):
        for c, name in enumerate(classes):
            for i in range(count):
                write_image(root / domain / name / f"{i}.jpg", 30 + 190 * (c % 2), seed=[d, c, i])
    return root


def write_benchmark(raw, name):
    folder, domains = BENCHMARKS[name]
    return write_folders(raw / folder, domains)


def write_waterbirds(raw, counts=((6, 1, 1, 2), (2, 2, 2, 2), (3, 3, 3, 3))):
    """`counts` is by split, then by (y, place) = 00, 01, 10, 11."""
    root, lines = raw / "waterbirds_v1.0", ["img_id,img_filename,y,split,place,place_filename"]
    for split, groups in enumerate(counts):
        for group, count in enumerate(groups):
            for _ in range(count):
                name = f"001.Albatross/bird_{len(lines)}.jpg"
                write_image(root / name, 30 + 190 * (group // 2), seed=len(lines))
                lines.append(f"{len(lines)},{name},{group // 2},{split},{group % 2},/o/sea.jpg")
    (root / "metadata.csv").write_text("\n".join(lines))
    return root


def write_camelyon17(raw):
    """Each hospital has six rows with split 0 and two with split 1."""
    root = raw / "camelyon17_v1.0"
    lines = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for centre in range(5):
        for i in range(8):
            stem = f"patient_{4 + centre:03}_node_1"
            path = root / "patches" / stem / f"patch_{stem}_x_{i}_y_32.png"
            write_image(path, 30 + 190 * (i % 2), seed=[centre, i])
            lines.append(f"{len(lines)},{4 + centre:03},1,{i},32,{i % 2},0,{centre},{int(i > 5)}")
    (root / "metadata.csv").write_text("\n".join(lines))
    return root


def write_backgrounds(raw, variants=VARIANTS):
    """ImageNet has a tench, which is class 0 and a fish, and a chihuahua, class 151 and a dog."""
    write_folders(raw / "imagenet", ["train", "val"], ["n01440764", "n02085620"])
    for variant in variants:
        for name in NINE:
            level = 30 if name == "08_fish" else 220
            write_image(raw / "bg_challenge" / variant / "val" / name / "n0_1.JPEG", level)


def write_tiny_resnet(folder, seed=0):
    """Save a narrow ResNet, with statistics far from a new one's, as timm saves to the hub."""
    import safetensors.torch
    import timm

    torch.manual_seed(seed)
    arguments = {"channels": [8, 8, 8, 16], "layers": [1, 1, 1, 1]}
    net = timm.create_model("resnet18", **arguments)
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for values in (module.weight.data, module.running_var):
                values.uniform_(0.5, 1.5)
            for values in (module.bias.data, module.running_mean):
                values.normal_(0, 0.1)
    folder.mkdir(parents=True, exist_ok=True)
    recipe = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4], "num_classes": 1000}
    recipe |= {"classifier": "fc", "first_conv": "conv1"}
    config = {"architecture": "resnet18", "model_args": arguments, "pretrained_cfg": recipe}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(net.state_dict(), folder / "model.safetensors")
    return net.eval()


def batch(inputs, index, seed=None):
    rng = None if seed is None else np.random.default_rng(seed)
    return inputs.read(np.asarray(index), rng)


def save_encoder(folder, kind):
    """Save a random `transformers` image model of two blocks, for 16×16 images."""
    import transformers
    from text.miniatures import save_tokenizer

    usual = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    usual["intermediate_size"] = 16
    settings = usual | {"image_size": 16, "patch_size": 8}
    if kind == "resnet":
        settings = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    if kind in ("clip", "siglip"):
        tokens = {"vocab_size": save_tokenizer(folder), "bos_token_id": 2, "eos_token_id": 3}
        text = usual | tokens | {"max_position_embeddings": 8, "pad_token_id": 0}
        settings = {"vision_config": settings, "text_config": text}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "do_normalize": True}
    processor |= {"image_mean": [0.25] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
