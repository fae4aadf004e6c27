"""Methods that infer environments from a reference model."""

NAMES = {
    "eiil": "inferred:EIIL",
    "reiil": "inferred:REIIL",
    "rei-werm": "inferred:REIWERM",
}
