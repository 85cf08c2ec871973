#!/usr/bin/env python3
"""Writes a Hugging Face folder with the sizes of Llama 3.2 1B and random weights, unless the folder exists.

It stands in for the real model on a machine that cannot download one. Its tokenizer is that of the tests' chat model.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from timing import default_device

CHAT_MODEL = Path(__file__).resolve().parents[2] / "tests/fixtures/chat/model"
SIZES = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 8192,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if folder.exists():
        return
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(CHAT_MODEL, **SIZES)
    with torch.device(default_device()):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # The folder gets its name once it is whole.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "model")
        model.save_pretrained(partial)
        transformers.AutoTokenizer.from_pretrained(CHAT_MODEL).save_pretrained(partial)
        partial.rename(folder)


if __name__ == "__main__":
    main()
