"""Texts as inputs."""

from oodbench.data.text.texts import Texts

__all__ = ["Texts"]
