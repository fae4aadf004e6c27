"""Tables as people save them. Nothing here imports torch."""
