"""Communication outside the compiled graphs."""

import numpy as np
from mindspore import Tensor, ops


def sum_over_ranks(value: float) -> float:
    return float(ops.AllReduce()(Tensor(np.array([value], np.float32))).asnumpy()[0])
