"""The built-in datasets."""

from oodbench.api import hookimpl


@hookimpl
def oodbench_datasets() -> dict[str, str]:
    targets = {
        "rotated-digits": "mnist.digits:RotatedDigits",
        "colored-digits": "mnist.digits:ColoredDigits",
        "rotated-mnist": "mnist.digits:RotatedMNIST",
        "colored-mnist": "mnist.digits:ColoredMNIST",
        "pacs": "domainbed:PACS",
        "vlcs": "domainbed:VLCS",
        "office-home": "domainbed:OfficeHome",
        "terra-incognita": "domainbed:TerraIncognita",
        "domain-net": "domainbed:DomainNet",
        "backgrounds": "backgrounds:Backgrounds",
        "amazon": "wilds.text:Amazon",
        "civilcomments": "wilds.text:CivilComments",
        "waterbirds": "wilds.images:Waterbirds",
        "camelyon17": "wilds.images:Camelyon17",
        "cmnist": "mnist.cmnist:CMNIST",
        "cbmnist": "mnist.cbmnist:CBMNIST",
        "sem": "sem:SEM",
        "image-folder": "image_folder:ImageFolder",
        "table": "table.dataset:Table",
    }
    return {name: f"{__name__}.{target}" for name, target in targets.items()}
