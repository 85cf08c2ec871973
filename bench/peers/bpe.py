#!/usr/bin/env python3
"""Trains a byte-level BPE of 8,192 tokens with Hugging Face's tokenizers, on each file that is named."""

import json
import sys
import time
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer


def chunks(path: Path) -> list[str]:
    """About 64 KiB each, cut where a word ends anyway. Lines would lose the tokens that span line ends."""
    parts = [""]
    with path.open(encoding="utf-8") as file:
        while block := file.read(1 << 16):
            end = max(block.rfind(" the"), 0)
            parts[-1] += block[:end]
            parts.append(block[end:])
    return parts


def main() -> None:
    for name in sys.argv[1:]:
        tokenizer = ByteLevelBPETokenizer()
        began = time.perf_counter()
        parts = chunks(Path(name))
        tokenizer.train_from_iterator(parts, vocab_size=8192, show_progress=False)
        taken = time.perf_counter() - began
        batches = (tokenizer.encode_batch(parts[first : first + 64]) for first in range(0, len(parts), 64))
        print(json.dumps({"train_s": taken, "tokens": sum(len(each) for batch in batches for each in batch)}))


if __name__ == "__main__":
    main()
