"""Methods for small groups and rare classes."""

NAMES = {
    "jtt": "jtt:JTT",
    "dfr": "dfr:DFR",
    "lff": "lff:LfF",
    "lisa": "lisa:LISA",
    "resample": "weighting:ReSample",
    "reweight": "weighting:ReWeight",
    "sqrt-reweight": "weighting:SqrtReWeight",
    "cb-loss": "weighting:ClassBalanced",
    "crt": "weighting:CRT",
    "focal": "losses:Focal",
    "ldam": "losses:LDAM",
    "balanced-softmax": "losses:BalancedSoftmax",
}
