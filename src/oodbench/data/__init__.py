"""Examples, wherever they live, and the batches drawn from them."""
