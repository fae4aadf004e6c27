"""Text and image models from the `transformers` library."""
