"""What a dataset of image files, or a model that reads them, needs."""

from oodbench.data.frozen import fixed_backbone, frozen_features
from oodbench.data.images.arrays import ImageArray
from oodbench.data.images.augment import DOMAINBED, IMAGENET, Augment
from oodbench.data.images.decoding import decode
from oodbench.data.images.inputs import Images, new_images
from oodbench.data.images.listing import (
    ALL_EXTENSIONS,
    EXTENSIONS,
    list_classes,
    list_images,
    subfolders,
)
from oodbench.data.images.transform import ImageSize, Transform

__all__ = [
    "ALL_EXTENSIONS",
    "DOMAINBED",
    "EXTENSIONS",
    "IMAGENET",
    "Augment",
    "ImageArray",
    "ImageSize",
    "Images",
    "Transform",
    "decode",
    "fixed_backbone",
    "frozen_features",
    "list_classes",
    "list_images",
    "new_images",
    "subfolders",
]
