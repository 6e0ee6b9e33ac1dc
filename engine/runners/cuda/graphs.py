"""Records a step's launches once, so that one call replays them all."""

from collections.abc import Callable

import torch

Work = Callable[[], None]


def record(works: list[Work], device: torch.device) -> list[Work]:
    """Each must take its inputs from fixed addresses. Off a GPU, a replay is another call."""
    if device.type != "cuda":
        return works
    stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
    torch.cuda.synchronize(device)
    replays: list[Work] = []
    for work in works:
        # Triton compiles, and cuBLAS and NCCL allocate, on first use, which no recording allows.
        with torch.cuda.stream(stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
        replays.append(graph.replay)
    torch.cuda.synchronize(device)
    return replays
