"""llama.cpp's HTTP server, from the xllamacpp wheel, in its fastest settings for this work."""

import contextlib
import json
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from api.machine import usable_cores
from benchmarks.processes import ServerProcess, start_server

SLOTS, SLOT_TOKENS = 16, 1024


@dataclass(frozen=True)
class LlamaCpp:
    process: ServerProcess
    name: str = "llama.cpp"
    http: httpx.AsyncClient = field(
        default_factory=lambda: httpx.AsyncClient(
            timeout=None, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
        )
    )

    async def stream(self, prompt: list[int], output_tokens: int) -> AsyncIterator[int]:
        body = {"prompt": prompt, "n_predict": output_tokens, "temperature": 0, "top_k": 1}
        body |= {"ignore_eos": True, "stream": True, "cache_prompt": True}
        received = 0
        async with self.http.stream(
            "POST", f"{self.process.url}/completion", json=body
        ) as response:
            async for line in response.aiter_lines():
                if line.startswith("data: "):
                    # It sends no message for a token that ends inside a character.
                    predicted = json.loads(line[6:])["tokens_predicted"]
                    yield predicted - received
                    received = predicted

    async def complete(self, prompt: str, output_tokens: int) -> str:
        body = {"prompt": prompt, "n_predict": output_tokens, "temperature": 0}
        response = await self.http.post(f"{self.process.url}/completion", json=body)
        return str(response.json()["content"])


@contextlib.contextmanager
def start_llama_cpp(gguf_file: Path) -> Iterator[LlamaCpp]:
    with start_server(sys.executable, "-m", __name__, str(gguf_file)) as process:
        yield LlamaCpp(process)


def _serve(file: str) -> None:
    import xllamacpp

    from torchberry.ports import LOOPBACK, free_ports

    settings = xllamacpp.CommonParams()
    settings.model.path = file
    settings.hostnames, settings.port = [LOOPBACK], free_ports(1)[0]
    settings.n_parallel, settings.n_ctx = SLOTS, SLOTS * SLOT_TOKENS
    settings.kv_unified = False
    settings.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_ENABLED
    settings.cpuparams.n_threads = settings.cpuparams_batch.n_threads = usable_cores()
    settings.verbosity = 0
    server = xllamacpp.Server(settings)
    print(f"Ready: {server.listening_address}", flush=True)
    signal.pause()


if __name__ == "__main__":
    _serve(sys.argv[1])
