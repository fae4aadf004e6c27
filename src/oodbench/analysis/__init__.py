"""Pure functions from the tables of a study to tables of findings. Nothing here draws."""
