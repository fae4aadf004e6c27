"""The built-in plugins, added through the same hooks as any other package's.

Each folder is an entry point, and its `__init__` names its classes.
"""
