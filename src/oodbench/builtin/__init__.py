"""The built-in plugins, added through the same hooks as any other package's."""

from oodbench.hooks import hookimpl


def _under(package: str, targets: dict[str, str]) -> dict[str, str]:
    return {name: f"{__name__}.{package}.{target}" for name, target in targets.items()}


@hookimpl
def oodbench_datasets() -> dict[str, str]:
    targets = {
        "rotated-digits": "digits:RotatedDigits",
        "colored-digits": "digits:ColoredDigits",
        "rotated-mnist": "digits:RotatedMNIST",
        "colored-mnist": "digits:ColoredMNIST",
        "pacs": "domainbed:PACS",
        "vlcs": "domainbed:VLCS",
        "office-home": "domainbed:OfficeHome",
        "terra-incognita": "domainbed:TerraIncognita",
        "domain-net": "domainbed:DomainNet",
        "backgrounds": "backgrounds:Backgrounds",
        "amazon": "wilds_text:Amazon",
        "civilcomments": "wilds_text:CivilComments",
        "waterbirds": "wilds_images:Waterbirds",
        "camelyon17": "wilds_images:Camelyon17",
        "cmnist": "cmnist:CMNIST",
        "cbmnist": "cbmnist:CBMNIST",
        "sem": "sem:SEM",
        "image-folder": "image_folder:ImageFolder",
        "table": "table:Table",
    }
    return _under("datasets", targets)


@hookimpl
def oodbench_models() -> dict[str, str]:
    targets = {
        "linear": "small:Linear",
        "mlp": "small:MLP",
        "convnet": "small:ConvNet",
        "timm": "vision:Timm",
        "transformers": "text:Transformers",
    }
    return _under("models", targets)


@hookimpl
def oodbench_optimizers() -> dict[str, str]:
    targets = {
        "sgd": "plain:SGD",
        "momentum": "plain:Momentum",
        "nesterov": "plain:Nesterov",
        "rmsprop": "adaptive:RMSprop",
        "adam": "adaptive:Adam",
        "adamw": "adamw:AdamW",
        "muon": "muon:Muon",
    }
    return _under("optimizers", targets)


@hookimpl
def oodbench_algorithms() -> dict[str, str]:
    targets = {
        "erm": "erm:ERM",
        "irm": "irm:IRM",
        "eiil": "inferred:EIIL",
        "reiil": "inferred:REIIL",
        "rei-werm": "inferred:REIWERM",
        "groupdro": "groupdro:GroupDRO",
        "vrex": "vrex:VREx",
        "coral": "coral:CORAL",
        "mixup": "mixup:Mixup",
        "jtt": "jtt:JTT",
        "dfr": "dfr:DFR",
    }
    return _under("algorithms", targets)
