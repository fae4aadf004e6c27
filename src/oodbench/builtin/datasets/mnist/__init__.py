"""Benchmarks made from handwritten digits."""
