"""A user's own data, as one table."""
