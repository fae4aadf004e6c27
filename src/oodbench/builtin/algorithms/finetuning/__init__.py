"""Methods for adapting a pretrained network."""

NAMES = {
    "lp-ft": "probing:LPFT",
    "erm-plus-plus": "probing:ERMPlusPlus",
    "miro": "miro:MIRO",
    "mixstyle": "mixstyle:MixStyle",
    "soup": "soup:Soup",
}
