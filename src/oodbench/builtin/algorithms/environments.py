from oodbench.builtin.algorithms.inference.environments import *  # noqa: F403
