from oodbench.builtin.algorithms.risks.vrex import VREx as VREx
