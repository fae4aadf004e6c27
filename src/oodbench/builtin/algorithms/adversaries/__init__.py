"""Methods that train the features against a second network."""

NAMES = {
    "dann": "dann:DANN",
    "cdann": "dann:CDANN",
    "adrmx": "adrmx:ADRMX",
    "sagnet": "sagnet:SagNet",
    "transfer": "transfer:Transfer",
    "urm": "urm:URM",
}
