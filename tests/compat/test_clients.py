"""Runs the checks in clients/, each with a real client in an environment of its own.

The clients' protobuf symbols clash with ours in one process, and their versions with each other's.
"""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tests.rigs.apis import grpc_address
from tests.rigs.clients import CHECKS, install
from tests.rigs.models import GPT2, SMOL, reference_of, tokenizer_of
from torchberry.api.stubs import orca_pb2, vertex_pb2

NAMES = sorted(pins.stem for pins in CHECKS.glob("*.txt"))
PROMPT = "The cat sat on the"


@pytest.fixture(scope="module")
def pythons(request):
    chosen = [item for item in request.session.items if item.module is request.module]
    names = [item.callspec.params["name"] for item in chosen]
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(install, names), strict=True))


@pytest.fixture(scope="module")
def facts(server):
    """Where the server is, and the right answers, from transformers."""
    tokenizer, model = tokenizer_of(GPT2), reference_of(GPT2)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=6, **options)
    tokens = output.sequences[0, -6:].tolist()
    prompt_tokens = inputs.input_ids[0].tolist()
    files = FileDescriptorSet()
    for stub in (orca_pb2, vertex_pb2):
        stub.DESCRIPTOR.CopyToProto(files.file.add())
    return {
        "url": server.url.removesuffix("/graphql"),
        "grpc": grpc_address(server),
        "descriptors": files.SerializeToString().hex(),
        "chat_model": SMOL,
        "greeting": "Hello! How can I help you today?",
        "model": GPT2,
        "prompt": PROMPT,
        "prompt_tokens": prompt_tokens,
        "second_embedding": model.get_input_embeddings().weight[prompt_tokens[1]].tolist(),
        "tokens": tokens,
        "text": tokenizer.decode(tokens),
        "logprobs": torch.cat(output.logits).log_softmax(-1)[range(6), tokens].tolist(),
    }


@pytest.mark.parametrize("name", NAMES)
def test_the_real_client_works(name, pythons, facts, tmp_path):
    # It inherits no key, proxy or tracing setting, and finds no credentials in its home.
    environment = {"HOME": str(tmp_path), "NO_GCE_CHECK": "true", "FACTS": json.dumps(facts)}
    options = ["-q", "--config-file", os.devnull, "--confcutdir", CHECKS, "--rootdir", tmp_path]
    command = [pythons[name], "-m", "pytest", *options, CHECKS / f"check_{name}.py"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
