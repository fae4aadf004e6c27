"""From a TOML file to the validated cells of a study."""

from oodbench.spec.cells import Cell
from oodbench.spec.compare import Compare
from oodbench.spec.file import Spec
from oodbench.spec.planning import Study, load_study
from oodbench.spec.trial import PluginSpec, TrialSpec

__all__ = ["Cell", "Compare", "PluginSpec", "Spec", "Study", "TrialSpec", "load_study"]
