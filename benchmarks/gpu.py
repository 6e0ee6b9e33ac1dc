"""The GPU engine beside transformers' `generate`, and beside the limit that memory sets.

python -m benchmarks.gpu [SHAPE...] [--rounds N] [--profile]
"""

import argparse
import gc
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu_worker import CALL_SECONDS, HandlerDriver
from benchmarks.random_models import SHAPES, config_of, write_model
from torchberry.api.controls import Controls
from torchberry.api.requests import Completion, Request

GREEDY: dict[str, Any] = {"temperature": 0}
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
rng = random.Random(0)


def timed(work: Callable[[], Any]) -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - began


def bandwidth() -> float:
    """Bytes a second: the better of a copy, counting both ways, and a sum, far past any cache."""
    source = torch.rand(1 << 30 if ON_GPU else 1 << 24, device=DEVICE)
    target = torch.empty_like(source)
    copying = min(timed(lambda: [target.copy_(source) for _ in range(10)]) for _ in range(3))
    summing = min(timed(lambda: [source.sum() for _ in range(10)]) for _ in range(3))
    return 10 * source.nbytes * max(2 / copying, 1 / summing)


def bytes_for_a_token(config: Any, context: float) -> float:
    """Every matrix once, and the keys and values of the context. Embeddings are only looked up."""
    head_dim, kv_heads = config.head_dim, config.num_key_value_heads
    attention = 2 * (config.num_attention_heads + kv_heads) * head_dim
    layer = config.hidden_size * (attention + 3 * config.intermediate_size)
    layer += 2 * context * kv_heads * head_dim
    values = config.num_hidden_layers * layer + config.vocab_size * config.hidden_size
    return float(values * config.dtype.itemsize)


def prompts(config: Any, streams: int, tokens: int) -> list[list[int]]:
    """New each time, so that no cache has seen them."""
    return [rng.choices(range(config.vocab_size - 1), k=tokens) for _ in range(streams)]


def ours(
    worker: HandlerDriver, config: Any, streams: int, tokens: int, controls: dict[str, Any]
) -> float:
    fixed = Controls(seed=[0], min_tokens=tokens, max_tokens=tokens, **controls)
    requests: list[Request] = [
        Completion(tokens=prompt, controls=fixed) for prompt in prompts(config, streams, tokens)
    ]
    # For one stream, a gateway's pause between calls would blur the moment when it ends.
    pace = CALL_SECONDS if streams > 1 else 0
    began = time.perf_counter()
    results = worker.generate(requests, pace)
    return sum(len(stream.tokens) for stream in results) / (time.perf_counter() - began)


def theirs(model: Any, streams: int, tokens: int, controls: dict[str, Any]) -> float:
    ids = torch.tensor(prompts(model.config, streams, tokens), device=DEVICE)
    options = {"do_sample": True, "top_k": 0, **controls} if controls["temperature"] else {}
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    generate = partial(model.generate, ids, attention_mask=torch.ones_like(ids), **options)
    return streams * tokens / timed(generate)


def measure(shape: str, folder: Path, options: argparse.Namespace) -> None:
    config, crowd, tokens = config_of(shape), options.streams, options.tokens
    workloads = {
        "1 stream": (1, tokens, GREEDY),
        f"{crowd} streams": (crowd, tokens, GREEDY),
        f"{crowd} streams, top-p and a penalty": (crowd, tokens, SAMPLING),
    }

    def speeds(run: Callable[..., float], rounds: int) -> list[float]:
        """The first round of each is a warm-up."""
        each = ([run(*workload) for _ in range(1 + rounds)][1:] for workload in workloads.values())
        return [median(results) for results in each]

    write_model(folder, config, DEVICE)
    bytes_per_second = bandwidth()
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=config.dtype)
    peer = speeds(partial(theirs, model.to(DEVICE)), 1)
    del model
    gc.collect()
    torch.cuda.empty_cache()

    began = time.perf_counter()
    worker = HandlerDriver(folder, 0 if ON_GPU else None, max_running=crowd, speculation=False)
    machine = torch.cuda.get_device_name(DEVICE) if ON_GPU else "no GPU"
    print(f"\n{shape}, {machine}: {worker.facts.runner}", end="; ")
    print(f"loaded in {time.perf_counter() - began:.0f} s\n")
    own = speeds(partial(ours, worker, config), options.rounds)
    print(f"| {tokens} + {tokens} tokens, output tokens/s | torchberry | transformers | Ratio |")
    print("|---|---|---|---|")
    for name, speed, other in zip(workloads, own, peer, strict=True):
        print(f"| {name} | {speed:,.0f} | {other:,.0f} | {speed / other:.1f} |")
    limit = bytes_per_second / bytes_for_a_token(config, context=1.5 * tokens)
    print(f"\nMemory moves {bytes_per_second / 1e9:,.0f} GB/s, which limits one stream to", end=" ")
    print(f"{limit:,.0f} tokens/s. It reaches {own[0] / limit:.0%} of that.", flush=True)
    for name, workload in workloads.items() if options.profile else ():
        with torch.profiler.profile() as profile:
            seconds = timed(partial(ours, worker, config, *workload))
        print(f"\n{name}: {seconds:.3f} s. What the kernels leave of that, the GPU waited.")
        print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=20))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128, help="of each prompt and each output")
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"{min(unknown)} is none of {', '.join(SHAPES)}")
    if not ON_GPU and options.shapes != ["toy"]:
        parser.error("torch finds no GPU. Without one, only the shape `toy` runs.")
    if len(options.shapes) == 1:
        with tempfile.TemporaryDirectory(prefix="torchberry-") as folder:
            measure(options.shapes[0], Path(folder), options)
        return
    # A process for each, since a worker keeps its memory to the end.
    flags = [word for word in sys.argv[1:] if word not in SHAPES]
    for shape in options.shapes or ["qwen3-0.6b", "llama-3.1-8b"]:
        subprocess.run([sys.executable, "-m", "benchmarks.gpu", shape, *flags], check=True)


if __name__ == "__main__":
    main()
