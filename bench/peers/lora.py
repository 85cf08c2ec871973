#!/usr/bin/env python3
"""Times a step of transformers with PEFT, in eager mode: LoRA of rank 8 on the blocks' linear layers.

A GPU takes bfloat16. The CPU takes float32 too, which is the faster on most processors.
"""

import argparse
import json

import peft
import torch
import transformers
from timing import default_device, median_ms, peak_memory


def time_step(dtype: torch.dtype, args: argparse.Namespace) -> None:
    base = transformers.AutoModelForCausalLM.from_pretrained(args.folder, dtype=dtype)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).to(args.device).train()
    learned = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(learned, fused=True)
    ids = torch.randint(base.config.vocab_size, (args.batch, args.context), device=args.device)

    def step() -> None:
        with torch.autocast(args.device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learned, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step_ms = median_ms(step, args.device, 3 if args.device == "cuda" else 1, 5)
    peer = f"transformers {transformers.__version__} with PEFT {peft.__version__}"
    row = {"peer": peer, "dtype": str(dtype).removeprefix("torch."), "step_ms": round(step_ms, 3)}
    print(json.dumps({**row, **peak_memory(args.device)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--batch", type=int, help="by default 16 on a GPU, else 1")
    parser.add_argument("--context", type=int, default=512)
    args = parser.parse_args()
    gpu = args.device == "cuda"
    args.batch = args.batch or (16 if gpu else 1)
    for dtype in [torch.bfloat16] if gpu else [torch.float32, torch.bfloat16]:
        time_step(dtype, args)


if __name__ == "__main__":
    main()
