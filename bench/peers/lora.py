#!/usr/bin/env python3
"""Times a step of transformers with PEFT on the CPU: LoRA of rank 8 on every linear layer, and 512 tokens."""

import json
import statistics
import sys
import time

import peft
import torch
from transformers import AutoModelForCausalLM


def step_ms(folder: str, dtype: torch.dtype) -> float:
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    ids = torch.randint(base.config.vocab_size, (1, 512))
    times = []
    for _ in range(6):
        began = time.perf_counter()
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times[1:])


if __name__ == "__main__":
    for dtype in (torch.float32, torch.bfloat16):
        print(json.dumps({"dtype": str(dtype).removeprefix("torch."), "step_ms": step_ms(sys.argv[1], dtype)}))
