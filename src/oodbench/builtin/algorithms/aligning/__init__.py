"""Methods that make the features of different environments alike."""

NAMES = {
    "coral": "distributions:CORAL",
    "mmd": "distributions:MMD",
    "causirl-coral": "distributions:CausIRLCORAL",
    "causirl-mmd": "distributions:CausIRLMMD",
    "cad": "cad:CAD",
    "cond-cad": "cad:CondCAD",
    "selfreg": "selfreg:SelfReg",
}
