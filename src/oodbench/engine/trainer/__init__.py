"""The one training loop: steps, stages and evaluation."""
