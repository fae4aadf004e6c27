"""The built-in algorithms."""

from oodbench.api import hookimpl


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
    return {name: f"{__name__}.{target}" for name, target in targets.items()}
