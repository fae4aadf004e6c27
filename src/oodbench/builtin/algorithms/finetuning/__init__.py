"""Methods for adapting a pretrained network."""

NAMES: dict[str, str] = {}
