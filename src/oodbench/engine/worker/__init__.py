"""What a worker does: a trial, on its device."""
