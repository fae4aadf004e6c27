"""Methods whose prediction for a row also reads the unlabeled rows beside it."""

NAMES = {
    "arm": "methods:ARM",
    "mtl": "methods:MTL",
}
