"""Ways to compute the same results sooner."""
