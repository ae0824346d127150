"""Seconds that transformers' `apply_chat_template` takes on one share of some conversations, which it holds in memory.

python transformers_chats.py TOKENIZER FILE SHARE SHARES
"""

import itertools
import json
import sys
import time

from transformers import AutoTokenizer

tokenizer, (share, shares) = AutoTokenizer.from_pretrained(sys.argv[1]), map(int, sys.argv[3:])
with open(sys.argv[2]) as file:
    conversations = [json.loads(line)["messages"] for line in itertools.islice(file, share, None, shares)]
start = time.perf_counter()
for at in range(0, len(conversations), 1000):
    tokenizer.apply_chat_template(conversations[at : at + 1000])
print(time.perf_counter() - start)
