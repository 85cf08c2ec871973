#!/usr/bin/env python3
"""Times transformers' greedy generation on a Hugging Face folder, in the dtype that it is stored in."""

import argparse
import json
from functools import partial

import torch
import transformers
from timing import default_device, median_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--prompt", type=int, default=256, help="tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens to time after it")
    parser.add_argument("--compile", action="store_true", help="a static cache, with which a GPU compiles the step")
    args = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.folder, dtype="auto").to(args.device).eval()
    # The folder's own settings might end the text early, or add work such as a penalty on repeats.
    model.generation_config = transformers.GenerationConfig(
        do_sample=False, cache_implementation="static" if args.compile else None
    )
    ids = torch.arange(args.prompt, device=args.device)[None] % model.config.vocab_size

    def generate(tokens: int) -> None:
        text = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens)
        if text.size(1) != args.prompt + tokens:
            raise RuntimeError(f"asked for {tokens} tokens, but got {text.size(1) - args.prompt}")

    # The prompt has been read when the first token comes.
    whole_ms, prompt_ms = (median_ms(partial(generate, tokens), args.device, 1, 3) for tokens in (1 + args.tokens, 1))
    dtype = str(model.dtype).removeprefix("torch.")
    row = {
        "peer": f"transformers {transformers.__version__} in {dtype}, {'static cache' if args.compile else 'eager'}",
        "prompt_tokens_per_s": round(1e3 * args.prompt / prompt_ms),
        "tokens_per_s": round(1e3 * args.tokens / (whole_ms - prompt_ms), 1),
    }
    print(json.dumps(row))


if __name__ == "__main__":
    main()
