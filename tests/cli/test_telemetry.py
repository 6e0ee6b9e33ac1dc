"""Traces as a collector receives them, and the metrics key."""

import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.rigs.faults import NAME
from tests.rigs.server import ErrorResponse, serve_backends, wait_until
from torchberry.api.stubs.orca_pb2 import V1CompletionsRequest
from torchberry.api.stubs.orca_pb2_grpc import TextGenerationServiceStub

SECRET, PARENT = "xylophone", "b7ad6b7169203331"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200 if self.path == "/v1/traces" else 404)
        self.end_headers()


@pytest.fixture(scope="module")
def collector():
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def gateway(faulty, collector, tmp_path_factory):
    environment = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    flags = "--api-key", "all", "--metrics-key", "look"
    folder = tmp_path_factory.mktemp("traced")
    with serve_backends(folder, [faulty.table], *flags, **environment) as server:
        yield server


def test_spans_follow_traceparent_on_every_transport_and_hold_no_text(gateway, collector):
    def traced(number):
        caller = gateway.called_with("all")
        caller.credentials["traceparent"] = f"00-{number:032x}-{PARENT}-01"
        caller.credentials["tracestate"] = f"note={SECRET}"
        return caller

    def spans():
        exports = map(ExportTraceServiceRequest.FromString, collector.bodies)
        scopes = (s for each in exports for r in each.resource_spans for s in r.scope_spans)
        return {int.from_bytes(span.trace_id): span for scope in scopes for span in scope.spans}

    input = {"prompt": SECRET, "minTokens": 3, "maxTokens": 3}
    usage = traced(1).query("completion", input | {"key": SECRET * 2})["usage"]
    list(traced(2).subscribe("completion", input))
    address = re.search(r"gRPC: (\S+)", gateway.output.read_text())[1]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        metadata = [(name.lower(), value) for name, value in traced(3).credentials.items()]
        request = V1CompletionsRequest(prompt=SECRET, max_tokens=3)
        list(TextGenerationServiceStub(channel).Generate(request, metadata=metadata))
    with pytest.raises(ErrorResponse):
        traced(4).query("completion", input | {"model": SECRET})
    malformed = gateway.called_with("all")
    malformed.credentials["traceparent"] = SECRET
    malformed.query("completion", input)

    found = wait_until(lambda: len(spans()) == 5 and spans())
    assert [found[number].parent_span_id.hex() for number in (1, 2, 3, 4)] == [PARENT] * 4
    attributes = {each.key: each.value for each in found[1].attributes}
    assert found[1].name == f"text_completion {NAME}"
    assert attributes["gen_ai.usage.input_tokens"].int_value == usage["promptTokens"]
    assert attributes["gen_ai.usage.output_tokens"].int_value == 3
    assert found[4].status.code == found[4].status.STATUS_CODE_ERROR
    assert SECRET.encode() not in b"".join(collector.bodies)


def test_the_metrics_key_opens_the_metrics_alone(gateway):
    prometheus = gateway.called_with("look")
    assert prometheus.metric("model_ready") == 1
    assert prometheus.get("/v1/models").status_code == 403
    assert gateway.called_with("other").get("/metrics").status_code == 401
