from oodbench.api import Algorithm, Network, Phase, Risk, Rows, Run


class ERM(Algorithm):
    """Minimise the mean training loss."""

    def fit(self, run: Run, data: Rows) -> Network:
        return run.train("final", data, Phase(Risk(run.task)))
