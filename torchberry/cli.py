"""The command line. Every flag is also an environment variable, TORCHBERRY_PORT and so on."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import typer

from api.archive import EngineSettings
from torchberry.problems import CommandError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENGINE = EngineSettings()

app = typer.Typer(
    help="The language-model server for web frontends.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def flag(name: str, help: str, **options: Any) -> Any:
    variable = f"TORCHBERRY_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=help, **options)


Host = Annotated[str, flag("host", "The server's address, on loopback.")]
Port = Annotated[int, flag("port", "The server's port.", min=0, max=65535)]


@app.command()
def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            envvar="TORCHBERRY_MODELS",
            help="Hugging Face ids or folders. The first is the default model.",
            show_default=DEFAULT_MODEL,
        ),
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    grpc_port: Annotated[
        int | None,
        flag(
            "grpc-port",
            "For gRPC clients.",
            min=0,
            max=65535,
            show_default="50051 beside port 8000, else a free one",
        ),
    ] = None,
    management_port: Annotated[
        int | None,
        flag(
            "management-port",
            "TorchServe's management API.",
            min=1,
            max=65535,
            show_default="8081 beside port 8000, else a free one",
        ),
    ] = None,
    state_dir: Annotated[
        Path | None,
        flag(
            "state-dir",
            "Holds key_file.json, model_store/ and logs/.",
            show_default="~/.local/state/torchberry/PORT",
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, flag("allow-origin", "Let pages of this origin in. Repeatable.")
    ] = None,
    max_running: Annotated[
        int, flag("max-running", "Generations in a model's batch.", min=1)
    ] = ENGINE.max_running,
    max_queued: Annotated[
        int, flag("max-queued", "Generations that may wait for it.", min=0)
    ] = ENGINE.max_queued,
    kv_tokens: Annotated[
        int | None,
        flag("kv-tokens", "Tokens in a model's KV cache.", min=32, show_default="by free memory"),
    ] = None,
    threads: Annotated[
        int | None, flag("threads", "Cores for a model.", min=1, show_default="all")
    ] = None,
    tensor_parallel: Annotated[
        int, flag("tensor-parallel", "Split each model over so many GPUs.", min=1)
    ] = 1,
    quantize: Annotated[
        Literal["int8"] | None,
        flag("quantize", "Round the weights on loading, for speed on a CPU."),
    ] = None,
    no_speculation: Annotated[
        bool, flag("no-speculation", "Never guess tokens ahead from the prompt.")
    ] = False,
    chat_template: Annotated[
        Path | None, flag("chat-template", "A Jinja template for models that have none.")
    ] = None,
) -> None:
    """Serve models over GraphQL."""
    with _one_line_failures():
        from torchberry import serve as server
        from torchberry.sources import Source

        server.serve(
            server.Settings(
                models=[Source(model.strip()) for model in models or [DEFAULT_MODEL]],
                host=host,
                port=port,
                grpc_port=grpc_port,
                management_port=management_port,
                state_dir=state_dir,
                allowed_origins=[_origin(url) for url in allow_origin or []],
                engine=EngineSettings(
                    max_running,
                    max_queued,
                    kv_tokens,
                    threads,
                    tensor_parallel,
                    quantize,
                    not no_speculation,
                ),
                chat_template=chat_template,
            )
        )


@app.command()
def chat(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    model: Annotated[str | None, flag("model", "A served model's name.")] = None,
    system: Annotated[str | None, flag("system", "A system message.")] = None,
    temperature: Annotated[float, flag("temperature", "0 picks the likeliest token.")] = 0.3,
    max_tokens: Annotated[int | None, flag("max-tokens", "The longest answer.")] = None,
) -> None:
    """Talk to a running server."""
    with _one_line_failures():
        from torchberry import chat as client

        url = f"ws://{f'[{host}]' if ':' in host else host}:{port}/graphql"
        client.chat(
            url, system, {"model": model, "temperature": temperature, "maxTokens": max_tokens}
        )


def _origin(url: str) -> str:
    """As a browser spells it, from an address as it is copied from the address bar."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url.strip().lower())
        usual_port = {"http": 80, "https": 443}.get(parts.scheme)
        if usual_port and parts.hostname and "*" not in parts.netloc and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.removesuffix(f':{usual_port}')}"
    raise CommandError(f"--allow-origin takes an address like http://localhost:5173, not {url!r}.")


@contextlib.contextmanager
def _one_line_failures() -> Iterator[None]:
    try:
        yield
    except (CommandError, OSError) as problem:
        print(f"torchberry: {problem}", file=sys.stderr)
        raise typer.Exit(1) from None
