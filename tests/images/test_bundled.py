import numpy as np
from sklearn.datasets import load_digits

from oodbench.builtin.datasets.mnist.digits import RotatedDigits


def test_the_bundled_digits_are_scikit_learns(tmp_path):
    images, digits = RotatedDigits().pool(tmp_path)
    theirs = load_digits()

    assert np.array_equal(images, np.rint(theirs.images * 255 / 16))
    assert np.array_equal(digits, theirs.target)
    assert digits.dtype == theirs.target.dtype
