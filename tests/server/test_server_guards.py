"""The limits, the key, and what the server tells an operator."""

import gzip
import json
import logging
import socket

import openai
import pydantic
import pytest
from support.serving import finish, serving, wait_until

import tensorglass as tg
from tensorglass.server import ServerLimits, bodies, create_app
from tensorglass.server.chat import _ChatBody
from tensorglass.server.inference import _InferenceBody

COMPLETIONS = "/v1/completions"
INFER = "/v2/models/scorer/infer"
BODY = {"prompt": "Once", "max_tokens": 3}
CALL = {
    "inputs": [
        {"name": "ids", "datatype": "INT64", "shape": [2], "data": [1, 2]},
        {"name": "shift", "datatype": "FP32", "shape": [2], "data": [0, 1]},
    ]
}


@pytest.fixture(scope="module")
def strict(llm, engine):
    limits = {"max_queue": 2, "max_body_bytes": 2000, "max_upload_bytes": 4000, "max_json_depth": 8}
    with serving({"chat": llm, "scorer": engine}, max_choices=4, max_schema_bytes=100, **limits) as endpoint:
        yield endpoint


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def with_schema(schema):
    return BODY | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("within", "past", "status", "limit"),
    [
        (json.dumps(BODY).ljust(2000).encode(), json.dumps(BODY).ljust(2001).encode(), 413, "max_body_bytes"),
        (with_schema(nested(5)), with_schema(nested(6)), 400, "max_json_depth"),
        (with_schema({"title": "x" * 88}), with_schema({"title": "x" * 89}), 400, "max_schema_bytes"),
        (BODY | {"prompt": ["a", "b"], "n": 2}, BODY | {"n": 5}, 400, "max_choices"),
    ],
    ids=["body", "depth", "schema", "choices"],
)
def test_each_limit_holds_exactly(strict, within, past, status, limit):
    assert strict.ask(COMPLETIONS, within).status == 200
    answer = strict.ask(COMPLETIONS, past)
    assert (answer.status, answer.json["error"]["code"]) == (status, limit)


def test_a_large_body_is_refused_however_it_comes(strict):
    assert strict.ask(COMPLETIONS, b"", {"Content-Length": 10**12}).status == 413
    assert strict.ask(COMPLETIONS, iter([b" " * 1500] * 2)).status == 413
    assert strict.ask(COMPLETIONS, gzip.compress(b" " * 100_000), {"Content-Encoding": "gzip"}).status == 413
    assert "max_upload_bytes" in strict.ask(INFER, bytes(4001)).json["error"]
    assert "max_body_bytes" in strict.ask(INFER, bytes(2001)).json["error"]


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        *((body, {}, 400) for body in (b"", b"{", b"[]", b"[" * 1999, b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}')),
        (b'{"prompt": "x", "min_p": NaN}', {}, 400),
        (b"{}", {"Content-Encoding": "gzip"}, 400),
        (gzip.compress(json.dumps(BODY).encode())[:-9], {"Content-Encoding": "gzip"}, 400),
        (b"{}", {"Content-Encoding": "br"}, 415),
        (None, {}, 405),
    ],
    ids=range(11),
)
def test_a_malformed_body_is_refused(strict, body, headers, status):
    answer = strict.ask(COMPLETIONS, body, headers)
    assert answer.status == status and answer.json["error"]["message"]


def test_a_body_is_checked_only_up_to_the_first_fault_of_each_list():
    many = [1] * 1000
    named = {str(n): [] for n in range(1000)}
    message = {"role": "user", "content": many, "tool_calls": many}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": many}}
    chat = {"messages": [message] * 100, "tool_choice": choice, "chat_template_kwargs": named, "logit_bias": named}
    chat |= dict.fromkeys(["tools", "modalities", "stop", "tensors"], many)
    for record, fields in (_ChatBody, chat), (_InferenceBody, {"inputs": many, "outputs": many}):
        with pytest.raises(pydantic.ValidationError) as raised:
            record.model_validate(fields)
        assert raised.value.error_count() < 30


def test_health_answers_while_a_large_body_is_checked(server, valve):
    checks = valve(bodies, "parse_json")
    large = server.begin(COMPLETIONS, json.dumps(BODY).ljust(100_000).encode())
    wait_until(lambda: checks.calls)
    assert server.ask("/health").status == 200
    checks.open()
    assert finish(large).status == 200


def test_a_base_url_without_its_version_is_told_the_routes(server):
    answer = server.ask("/completions", BODY)
    assert answer.status == 404 and COMPLETIONS in answer.json["error"]["message"]


def test_a_full_queue_refuses_at_once_and_health_still_answers(strict, engine, valve):
    calls = valve(engine, "run_named")
    running = strict.begin(INFER, CALL)
    wait_until(lambda: calls.calls)
    waiting = strict.begin(INFER, CALL)
    wait_until(lambda: strict.metric("queue_length") == 2)
    with pytest.raises(openai.RateLimitError) as raised, strict.openai() as client:
        client.completions.create(model="chat", prompt="Once")
    assert raised.value.response.headers["Retry-After"] == "1"
    assert strict.ask("/health").json == {"status": "ok"}

    waiting.close()
    wait_until(lambda: strict.metric("queue_length") == 1)
    assert strict.ask(COMPLETIONS, BODY).status == 200  # The engine holds up no other model.
    calls.open()
    assert finish(running).status == strict.ask(INFER, CALL).status == 200
    assert calls.calls == 2  # That of the client that left never ran.


@pytest.mark.long
def test_a_client_that_stalls_loses_its_place(llm):
    with serving({"chat": llm}, client_timeout=1) as server:
        assert server.ask(COMPLETIONS, b"{", {"Content-Length": 100}).status == 408
        # The alternatives are more than the sockets' buffers hold.
        body = {"messages": [{"role": "user", "content": "x"}], "stream": True, "n": 16, "ignore_eos": True}
        connection = server.begin("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 20})
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        wait_until(lambda: server.metric("requests_total", status=499))
        wait_until(lambda: server.metric("queue_length") == server.metric("cache_pages_held") == 0)
        connection.close()


def test_the_key_guards_everything_but_health(llm):
    app = create_app({"chat": llm})
    paths = {route.path.replace("{name:path}", "chat") for route in app.routes} - {"/health"}
    assert {"/metrics", "/v2", "/glass-box/profile", COMPLETIONS} <= paths
    with serving({"chat": llm}, api_key="sesame") as server:
        for path in [*paths, "/absent", "/health/"]:
            assert server.ask(path).status == server.ask(path, BODY).status == 401
        for header in "Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame", "Bearer sésame":
            assert server.ask("/v1/models", None, {"Authorization": header}).status == 401
        assert server.ask("/health").status == 200
        with server.openai("wrong") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        with server.openai("sesame") as client:
            assert client.completions.create(model="chat", prompt="Once").choices


def test_there_is_no_page_that_would_load_from_the_network(server):
    assert {server.ask(path).status for path in ("/docs", "/redoc", "/openapi.json")} == {404}


def test_a_requests_id_is_in_the_log_the_dump_and_the_profile(server, llm, caplog, tmp_path):
    with caplog.at_level(logging.INFO, "tensorglass.server"), llm.dump(tmp_path, ["tokens"]), tg.profile() as profile:
        answer = server.ask(COMPLETIONS, {"prompt": "a secret", "max_tokens": 2}, {"X-Request-Id": "their id"})
        request_id = answer.headers["X-Request-Id"]
        line = wait_until(lambda: [x for x in caplog.messages if request_id in x])[0]
    assert "POST /v1/completions 200" in line and "model=org/chat client_id=their%20id" in line
    assert "secret" not in caplog.text
    assert [x.request_ids for x in tg.load_dumps(tmp_path)] == [(request_id,)] * 2
    assert request_id in profile.save(tmp_path / "trace.json").read_text()


def test_the_metrics_count_what_was_served(llm):
    with serving({"chat": llm}) as server:
        for body in BODY, BODY | {"stream": True, "n": 2}, BODY | {"model": "absent"}:
            server.ask(COMPLETIONS, body)
        wait_until(lambda: server.metric("requests_total", route="completions") == 3)
        assert server.metric("requests_total", model="chat", status=200) == 2
        assert server.metric("request_seconds_count", route="completions") == 2
        assert server.metric("time_to_first_token_seconds_count", model="chat") == 2
        assert (server.metric("prompt_tokens_total"), server.metric("generated_tokens_total")) == (8, 9)
        assert server.metric("cache_pages", model="chat") == llm.usage.pages
        assert b"absent" not in server.ask("/metrics").body


def test_a_bad_configuration_is_refused(engine):
    with pytest.raises(tg.OptionError, match="max_queue"):
        ServerLimits(max_queue=0)
    with pytest.raises(tg.OptionError, match="API key"):
        create_app({"m": engine}, api_key="")
    with pytest.raises(tg.OptionError, match="'m' is a str"):
        create_app({"m": "model.tg"})
