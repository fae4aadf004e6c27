"""Methods that minimise another risk than the mean loss, or add a penalty to it."""

NAMES = {
    "erm": "erm:ERM",
    "irm": "irm:IRM",
    "vrex": "vrex:VREx",
    "groupdro": "groupdro:GroupDRO",
    "mixup": "mixup:Mixup",
    "sd": "sd:SD",
    "ib-erm": "bottleneck:IBERM",
    "ib-irm": "bottleneck:IBIRM",
    "eqrm": "eqrm:EQRM",
    "rdm": "rdm:RDM",
    "cvar-dro": "cvar:CVaRDRO",
}
