"""Training for objectives that compare environments with each other."""

from oodbench.api import Network, Objective, Phase, Rows, Run


def train_across_envs(run: Run, data: Rows, objective: Objective) -> Network:
    """Train the final stage, on batches of two environments where the protocol draws one.

    A batch of one has nothing to compare, and the method would be ERM under another name.
    """
    train = run.settings
    if train.envs_per_batch == 1:
        train = train.model_copy(update={"envs_per_batch": 2})
    return run.train("final", data, Phase(objective, train))
