"""All that happens before anything trains: data is fetched and checked, and methods rehearsed."""

from oodbench.study.preparing.preparer import Preparer, in_batches

__all__ = ["Preparer", "in_batches"]
