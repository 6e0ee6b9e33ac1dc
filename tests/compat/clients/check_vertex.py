"""google-cloud-aiplatform, on a channel of its own and with no credentials."""

import grpc
import pytest
from given import FACTS, differences_from_ours
from google.api_core.exceptions import InvalidArgument, NotFound
from google.auth.credentials import AnonymousCredentials
from google.cloud import aiplatform_v1 as vertex
from google.cloud.aiplatform_v1.services.llm_utility_service.transports import (
    LlmUtilityServiceGrpcTransport,
)
from google.protobuf.struct_pb2 import Struct, Value

transport = LlmUtilityServiceGrpcTransport(
    host=FACTS.grpc, credentials=AnonymousCredentials(), channel=grpc.insecure_channel(FACTS.grpc)
)
client = vertex.LlmUtilityServiceClient(transport=transport)
ENDPOINT = f"projects/p/locations/l/publishers/google/models/{FACTS.model.split('/')[1]}"
PARTS = ["Grüße, ", "世界 😀"]
CONTENT = {"role": "model", "parts": [{"text": text} for text in PARTS]}


def test_our_messages_are_its_own():
    requests = vertex.ComputeTokensRequest, vertex.CountTokensRequest
    responses = vertex.ComputeTokensResponse, vertex.CountTokensResponse
    assert differences_from_ours(*(kind.pb() for kind in requests + responses)) == []


def test_tokens_are_computed_for_instances_and_then_contents():
    instance = Value(struct_value=Struct(fields={"prompt": Value(string_value=FACTS.prompt)}))
    request = vertex.ComputeTokensRequest(endpoint=ENDPOINT, contents=[CONTENT])
    request.instances.append(instance)
    first, second = client.compute_tokens(request=request).tokens_info
    assert list(first.token_ids) == FACTS.prompt_tokens
    assert (b"".join(second.tokens).decode(), second.role) == ("".join(PARTS), "model")


def test_tokens_are_counted():
    request = {"model": ENDPOINT, "contents": [CONTENT]}
    [info] = client.compute_tokens(request=request).tokens_info
    instruction = {"system_instruction": {"parts": [{"text": FACTS.prompt}]}}
    count = client.count_tokens(request=request | instruction)
    assert count.total_tokens == len(info.token_ids) + len(FACTS.prompt_tokens)
    assert count.total_billable_characters == len("Grüße,世界😀" + FACTS.prompt.replace(" ", ""))
    [details] = count.prompt_tokens_details
    assert (details.modality, details.token_count) == (vertex.Modality.TEXT, count.total_tokens)


def test_errors_are_raised():
    with pytest.raises(NotFound, match="`endpoint`"):
        client.count_tokens(request={"endpoint": "endpoints/absent", "contents": [CONTENT]})
    image = {"parts": [{"inline_data": {"mime_type": "image/png", "data": b"."}}]}
    with pytest.raises(InvalidArgument, match=r"`contents\[0\]`"):
        client.count_tokens(request={"endpoint": ENDPOINT, "contents": [image]})
