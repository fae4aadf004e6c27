"""Image files as inputs."""

from oodbench.data.images.inputs import Images

__all__ = ["Images"]
