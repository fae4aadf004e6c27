from oodbench.builtin.algorithms.risks.irm import IRM as IRM
