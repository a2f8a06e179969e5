"""What the pod gets of a request's body."""

import pytest

TOOLS = '[{"type":"function","function":{"parameters":{"z":1e2,"a":1.0,"m":-0},"name":"f"}}]'
BODY = f'{{ "z":{{"b":1.0,"a":NaN}},\n"model":"m" , "tools":{TOOLS}, "prompt":"caf\\u00e9 é"}}\n'
ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/pooling"]


@pytest.mark.parametrize("route", ROUTES)
def test_the_pod_gets_the_clients_exact_bytes_every_time(start_gateway, a, route):
    gateway = start_gateway(a.config)
    for _ in range(50):
        gateway.post(route, content=BODY)
    assert [body for request, body in a.requests if request.path == route] == [BODY.encode()] * 50


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("padding", [0, 300_000])
def test_reserved_members_are_cut_out_and_the_rest_keeps_its_bytes(
    start_gateway, a, route, padding
):
    start = f'{{"pad":"{"x" * padding}", "é":1.50,'
    sent = (
        f'{start} "kv_transfer_params": {{"remote_host": "}}"}}, "ec_tr\\u0061nsfer_params":null,\n'
        '"vllm_xargs": {"z": 1, "kv_cache_report_mode": "full"}, "a": {"kv_transfer_params": 1} }'
    )
    start_gateway(a.config).post(route, content=sent)
    expected = f'{start} "vllm_xargs": {{"z": 1}}, "a": {{"kv_transfer_params": 1}} }}'
    assert a.requests[-1][1] == expected.encode()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32-be"])
def test_no_encoding_that_the_engine_reads_hides_a_reserved_member(start_gateway, a, encoding):
    sent = '{"kv_transfer_params": {}, "prompt": "é"}'.encode(encoding)
    start_gateway(a.config).post("/v1/completions", content=sent)
    assert a.requests[-1][1] == '{"prompt": "é"}'.encode(encoding)
