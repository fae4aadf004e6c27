"""A trial's model, outside its study."""
