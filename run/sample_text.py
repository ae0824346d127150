"""Write the text that the quick start trains on: the language reference that every Python carries.

With `--judge CONFIG`, compare that run's last held-out loss with the unigram entropy of the held-out text, which is
the best loss of any model that ignores context.
"""

import argparse
import json
import math
import sys
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

FOLDER = Path("output/sample_text")
PASSAGE_CHARACTERS = 1000


def passages() -> list[str]:
    """Some topics contain others whole, so each paragraph is used once: none is both trained on and held out."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    joined = [""]
    for paragraph in filter(None, paragraphs):
        if len(joined[-1]) >= PASSAGE_CHARACTERS:
            joined.append("")
        joined[-1] += paragraph + "\n"
    return joined


def write() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    texts = passages()
    for name, held_out in (("train.jsonl", False), ("held_out.jsonl", True)):
        chosen = [text for index, text in enumerate(texts) if (index % 12 == 0) == held_out]
        path, content = FOLDER / name, "".join(json.dumps({"text": text}) + "\n" for text in chosen)
        if not path.exists() or path.read_text() != content:
            path.write_text(content)
        print(f"{path}: {len(chosen)} passages, {sum(map(len, chosen)):,} characters")


def judge(config_path: str) -> bool:
    import mindllm

    config = mindllm.load_config(config_path)
    rows = mindllm.show(config, ["data.train=[]"], rows=sys.maxsize)["rows"]  # with no other data, the held-out rows
    counts = Counter(label for row in rows for label in row["labels"] if label != -100)
    entropy = -sum(count * math.log(count / counts.total()) for count in counts.values()) / counts.total()
    loss = json.loads(Path(config.output_dir, "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    verdict = "below" if loss < entropy else "NOT below"
    print(f"The held-out loss, {loss:.3f}, is {verdict} the unigram entropy of the held-out text, {entropy:.3f}.")
    return loss < entropy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--judge", metavar="CONFIG")
    if config_path := parser.parse_args().judge:
        sys.exit(0 if judge(config_path) else 1)
    write()
