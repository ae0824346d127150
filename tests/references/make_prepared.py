"""Writes prepared_vN.tar.xz. Run it from the checkout, and only for a new version of the format."""

import os
import shutil
import tempfile
from pathlib import Path

from mindllm.data.preparation.cache import VERSION
from tests.data.kit import configure, prepare, write_lines

archive = Path(__file__).resolve().with_name(f"prepared_v{VERSION}")
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    file = write_lines(Path("a.jsonl"), [{"text": "5 6"}, {"prompt": "10", "response": "20"}])
    prepare(configure(Path(), file, seq_length=12, chat_format="baichuan2"))
    shutil.make_archive(str(archive), "xztar", next(Path("output/data").glob("a-*")))
