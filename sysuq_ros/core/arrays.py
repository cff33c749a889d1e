"""Type aliases for NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
RgbImage = NDArray[np.uint8]  # height x width x 3
RecordArray = NDArray[Any]  # has a structured dtype, whose fields kernels read by name
NamedArrays = dict[str, NDArray[Any]]
