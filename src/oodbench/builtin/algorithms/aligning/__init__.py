"""Methods that make the features of different environments alike."""

NAMES = {
    "coral": "coral:CORAL",
}
