"""The datasets of WILDS (Koh et al., 2021)."""
