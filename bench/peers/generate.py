#!/usr/bin/env python3
"""Times llama.cpp on a Hugging Face Llama folder.

It needs gguf, safetensors, torch, and llama-cpp-python built from source.
The converted file has no tokenizer and keeps Hugging Face's order of RoPE pairs, so it serves for timing only.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import gguf
import llama_cpp
from safetensors.torch import load_file

PROMPT, NEW_TOKENS = 256, 64


def convert(folder: Path, to: Path, kind: gguf.GGMLQuantizationType) -> None:
    config = json.loads((folder / "config.json").read_text())
    out = gguf.GGUFWriter(to, "llama")
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_vocab_size(config["vocab_size"])
    out.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        stored = kind if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quants.quantize(weight.float().numpy(), stored)
        out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=stored)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def rates(model: llama_cpp.Llama) -> tuple[float, float]:
    model.reset()
    began = time.perf_counter()
    model.eval(list(range(PROMPT)))
    prompted = time.perf_counter()
    for token in range(NEW_TOKENS):
        model.eval([token])
    return PROMPT / (prompted - began), NEW_TOKENS / (time.perf_counter() - prompted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--types", nargs="+", default=["F32", "BF16", "Q8_0"])
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    for kind in args.types:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "model.gguf")
            convert(args.folder, path, gguf.GGMLQuantizationType[kind])
            model = llama_cpp.Llama(str(path), n_threads=args.threads, n_threads_batch=args.threads, verbose=False)
            prompt, decode = map(statistics.median, zip(*(rates(model) for _ in range(5)), strict=True))
        figures = {"prompt_tokens_per_s": round(prompt), "tokens_per_s": round(decode, 1)}
        print(json.dumps({"peer": f"llama.cpp in {kind}", "version": llama_cpp.__version__, **figures}), flush=True)


if __name__ == "__main__":
    main()
