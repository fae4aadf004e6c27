"""Measures of a whole split's predictions."""
