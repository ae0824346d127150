"""Files of text and tokens in, batches out."""

from mindllm.data.checks import check_data, tokenizer_is_here
from mindllm.data.collation import collate, synthetic_batch
from mindllm.data.dataset import Dataset
from mindllm.data.loader import eval_batches, train_batches, train_dataset, with_mask_if_crowded
from mindllm.data.preparation.builder import ROWS_VERSION, PreparedData, prepare, publish
from mindllm.data.preview import Preview, show
from mindllm.data.types import Batch, Report
from mindllm.data.vocabulary import open_tokenizer
