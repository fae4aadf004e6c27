"""Matching a spec with what a study's folder already holds."""
