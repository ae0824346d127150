"""Files of text and tokens in, batches out."""

from mindllm.data.batch import Batch
from mindllm.data.collation import collate
from mindllm.data.synthetic import synthetic_batch

__all__ = ["Batch", "collate", "synthetic_batch"]
