"""The table of the structural equation models."""
