"""Methods for small groups and rare classes."""

NAMES = {
    "jtt": "jtt:JTT",
    "dfr": "dfr:DFR",
}
