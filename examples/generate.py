"""GPT-2 continues several prompts at once over a paged KV cache: `python -m examples.generate "Once upon a time"`.

It runs in CuPy, or in NumPy where there is no GPU, on the published weights. It needs the packages `safetensors` and
`tokenizers`, `huggingface_hub` unless `--model` is a folder, and on a GPU CuPy's `ctk` extra, for cuBLAS.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import cuflash
from examples.cupy_step import array_library

Array = Any
xp = array_library()
PAGE_SIZE = 16
FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class PagedCache:
    """One pool of pages for each layer. A sequence takes a page whenever it has filled its last."""

    def __init__(self, model: "GPT2", final_lengths: list[int], dtype: str) -> None:
        pages = [-(-length // PAGE_SIZE) for length in final_lengths]
        # Unused slots are never looked at, so they need no zeros.
        self.pools = xp.empty((model.layers, 2, sum(pages), PAGE_SIZE, model.heads, model.head_size), dtype)
        self.free = list(range(sum(pages)))
        self.table = np.full((len(pages), max(pages)), -1, np.int32)
        self.lengths = np.zeros(len(pages), np.int32)

    def grow(self, counts: list[int]) -> Callable[..., Array]:
        """Makes room for each sequence's new tokens, and gives the attention of the step that brings them."""
        before, self.lengths = self.lengths, self.lengths + counts
        for pages, length in zip(self.table, self.lengths, strict=True):
            for entry in range((pages >= 0).sum(), -(-length // PAGE_SIZE)):
                pages[entry] = self.free.pop()
        start, lengths, table, offsets = map(xp.asarray, (before, self.lengths, self.table, np.cumsum([0, *counts])))

        def attend(layer: int, qkv: Array) -> Array:
            k_cache, v_cache = self.pools[layer]
            q, k, v = qkv.astype(self.pools.dtype, copy=False).swapaxes(0, 1)
            cuflash.append(k_cache, v_cache, k, v, start, block_table=table, cu_seqlens=offsets)
            return cuflash.decode(q, k_cache, v_cache, lengths, block_table=table, cu_seqlens_q=offsets)

        return attend


class GPT2:
    """The layers around attention, in float32, on the packed tokens of all sequences."""

    def __init__(self, config: dict[str, Any], weights: dict[str, np.ndarray]) -> None:
        self.weights = {name.removeprefix("transformer."): xp.asarray(x, np.float32) for name, x in weights.items()}
        self.layers, self.heads, self.epsilon = config["n_layer"], config["n_head"], config["layer_norm_epsilon"]
        self.context, width = self.weights["wpe.weight"].shape
        self.head_size = width // self.heads

    def hidden(self, tokens: Array, positions: Array, attend: Callable[..., Array]) -> Array:
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][positions]
        for layer in range(self.layers):
            qkv = self.linear(f"h.{layer}.attn.c_attn", self.norm(f"h.{layer}.ln_1", x))
            out = attend(layer, qkv.reshape(len(x), 3, self.heads, self.head_size))
            x = x + self.linear(f"h.{layer}.attn.c_proj", out.reshape(x.shape).astype(np.float32))
            y = self.linear(f"h.{layer}.mlp.c_fc", self.norm(f"h.{layer}.ln_2", x))
            gelu = 0.5 * y * (1 + xp.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y * y * y)))
            x = x + self.linear(f"h.{layer}.mlp.c_proj", gelu)
        return x

    def logits(self, hidden: Array) -> Array:
        return self.norm("ln_f", hidden) @ self.weights["wte.weight"].T

    def linear(self, name: str, x: Array) -> Array:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name: str, x: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        normal = centred / xp.sqrt((centred * centred).mean(-1, keepdims=True) + self.epsilon)
        return normal * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def generate(model: GPT2, prompts: list[list[int]], count: int, dtype: str) -> list[list[int]]:
    """The `count` likeliest tokens after each prompt, one by one. The first step takes in the whole prompts."""
    cache = PagedCache(model, [len(prompt) + count for prompt in prompts], dtype)
    counts, tokens, chosen = [len(prompt) for prompt in prompts], xp.asarray(np.concatenate(prompts)), []
    for _ in range(count):
        positions = np.concatenate([first + np.arange(n) for first, n in zip(cache.lengths, counts, strict=True)])
        hidden = model.hidden(tokens, xp.asarray(positions), cache.grow(counts))
        tokens = model.logits(hidden[xp.asarray(np.cumsum(counts) - 1)]).argmax(-1)
        counts = [1] * len(prompts)
        chosen.append(tokens)
    return xp.stack(chosen, 1).tolist()


def find(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=FILES))


def main(arguments: list[str] | None = None) -> list[list[int]]:
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(prog="python -m examples.generate", description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The capital of France is", "Once upon a time"])
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    parser.add_argument("--dtype", default="float16", choices=["float16", "float32"], help="of the cache")
    options = parser.parse_args(arguments)

    folder = find(options.model)
    if missing := [name for name in FILES if not (folder / name).exists()]:
        parser.error(f"--model has no {missing[0]}")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = GPT2(json.loads((folder / "config.json").read_text("utf-8")), load_file(folder / "model.safetensors"))
    prompts = [tokenizer.encode(prompt).ids for prompt in options.prompts]
    if options.tokens < 1 or not all(0 < len(prompt) <= model.context - options.tokens for prompt in prompts):
        parser.error(f"each prompt and --tokens must be at least 1 token, and at most {model.context} together")

    continuations = generate(model, prompts, options.tokens, options.dtype)
    for prompt, continuation in zip(prompts, continuations, strict=True):
        print(tokenizer.decode(prompt + continuation), end="\n\n")
    return continuations


if __name__ == "__main__":
    main()
