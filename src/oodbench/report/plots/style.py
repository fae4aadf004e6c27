"""How plots look. An optimizer has one colour, and for print in grey one marker, dash and hatch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

STYLE: Any = {
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # fixed, which spares matplotlib a costly search for room
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.91",
    "grid.linewidth": 0.5,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "xtick.bottom": False,
    "ytick.left": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "hatch.linewidth": 0.5,
    "legend.frameon": False,
    "text.parse_math": False,  # labels are users' text, dollar signs and all
    "text.usetex": False,
    "text.hinting": "no_hinting",  # so that one layout fits every format and resolution
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "oodbench",
}
INK = "0.15"
FAINT = "0.6"
LEADER = "#1a5da6"
DIAGONAL: dict[str, Any] = {"color": FAINT, "linestyle": (0, (4, 3)), "linewidth": 0.8}


class Look(NamedTuple):
    colour: str
    marker: str
    dash: Any
    hatch: str

    def fill(self, hatched: bool = True) -> dict[str, Any]:
        """Return the style of a bar or a box."""
        hatch = self.hatch if hatched else ""
        colours = {"facecolor": (self.colour, 0.45 if hatch else 0.7), "edgecolor": self.colour}
        return colours | {"hatch": hatch or None, "linewidth": 0.6}


# The first five colours are those of Naganuma et al. (2023).
_KNOWN = {
    "sgd": Look("#377eb8", "o", "-", ""),
    "momentum": Look("#ff7f00", "s", (0, (5, 1.5)), "////"),
    "nesterov": Look("#4daf4a", "D", (0, (1, 1)), "...."),
    "rmsprop": Look("#8b0000", "v", (0, (5, 1.2, 1, 1.2)), "\\\\\\\\"),
    "adam": Look("#984ea3", "^", (0, (2.5, 1)), "xxxx"),
    "adamw": Look("#f781bf", "P", (0, (4, 1, 1, 1, 1, 1)), "----"),
    "muon": Look("#222222", "X", (0, (8, 2)), "||||"),
}
_SPARE = [
    Look("#0f8b8d", "o", "-", "++++"),
    Look("#b8860b", "<", (0, (3, 2)), "oo"),
    Look("#56b4e9", ">", (0, (1, 2)), "//"),
    Look("#a65628", "p", (0, (6, 1, 2, 1)), "\\\\"),
    Look("#777777", "*", (0, (2, 2)), "xx"),
]


def looks(optimizers: Sequence[str]) -> dict[str, Look]:
    """Give each of a study's optimizers its look. A known name has the same one in every study."""
    known = {name: _KNOWN[name] for name in optimizers if name in _KNOWN}
    for name in optimizers:
        if name.lower() in _KNOWN and _KNOWN[name.lower()] not in known.values():
            known[name] = _KNOWN[name.lower()]
    spare = _SPARE + [look for look in _KNOWN.values() if look not in known.values()]
    others = [name for name in optimizers if name not in known]
    # Past the last spare look, colours come round again with other markers.
    known |= {
        name: spare[i % len(spare)]._replace(
            marker=spare[(i + i // len(spare)) % len(spare)].marker
        )
        for i, name in enumerate(others)
    }
    return {name: known[name] for name in optimizers}
