"""Getting a dataset's files."""
