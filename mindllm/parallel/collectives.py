"""Communication outside the compiled graphs."""

import numpy as np
from mindspore import Tensor, ops


def sum_over_ranks(values: np.ndarray) -> np.ndarray:
    return ops.AllReduce()(Tensor(values.astype(np.float32))).asnumpy()
