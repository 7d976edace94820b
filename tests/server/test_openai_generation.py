"""The official client gets, from the chat and completion routes, what the library gives."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.language_models import greedy, make_tokenizer, with_tokenizer
from support.serving import finish, serving, wait_until

MODEL = "org/chat"
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Give a city's weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Łódź"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def valid(kind, parsed):
    """The client builds its records without checking them, so this does."""
    return kind.model_validate(parsed.to_dict())


def test_the_models_are_listed(client):
    assert [(x.id, x.object, x.task) for x in client.models.list()] == [
        (MODEL, "model", "generate"),
        ("org/scorer", "model", "infer"),
    ]
    assert valid(openai.types.Model, client.models.retrieve(MODEL)).id == MODEL


def test_a_chat_gets_the_tokens_that_transformers_generates(client, causal_model):
    model, tokenizer = causal_model
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    reply = client.chat.completions.create(model=MODEL, messages=CHAT, max_completion_tokens=12)
    (choice,) = valid(ChatCompletion, reply).choices
    assert choice.message.content == tokenizer.decode(greedy(model, prompt, 12), skip_special_tokens=True)
    assert (choice.finish_reason, reply.model, reply.id) == ("length", MODEL, reply._request_id)
    assert reply.usage.to_dict() == {
        "prompt_tokens": len(prompt),
        "completion_tokens": 12,
        "total_tokens": len(prompt) + 12,
    }


def test_a_stream_adds_up_to_the_whole_answer(client):
    settings = {"model": MODEL, "messages": CHAT, "max_tokens": 20, "n": 3, "temperature": 1, "seed": -5}
    settings |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**settings)
    with client.chat.completions.stream(**settings, stream_options={"include_usage": True}) as stream:
        chunks = [valid(ChatCompletionChunk, event.chunk) for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot

    def essence(reply):
        return [
            (x.index, x.message.role, x.message.content, x.logprobs.content, x.finish_reason) for x in reply.choices
        ]

    assert essence(joined) == essence(whole)
    assert len({x.message.content for x in whole.choices}) == 3
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)


def test_logprobs_are_the_models(client, causal_model):
    model, _ = causal_model
    prompt = [5, 6, 7]
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max()
    reply = client.completions.create(model=MODEL, prompt=prompt, max_tokens=3, logprobs=2)
    logprobs = valid(Completion, reply).choices[0].logprobs
    assert logprobs.token_logprobs[0] == pytest.approx(float(expected), abs=1e-4)
    assert logprobs.top_logprobs[0][logprobs.tokens[0]] == logprobs.token_logprobs[0]
    assert logprobs.text_offset == [len("".join(logprobs.tokens[:n])) for n in range(3)]


@pytest.mark.parametrize(
    ("fields", "extra", "settings"),
    [
        ({"temperature": 0.9, "top_p": 0.8, "seed": 3}, {"top_k": 9}, {"top_k": 9}),
        ({"temperature": 2, "seed": 3}, {"min_p": 0.3}, {"min_p": 0.3}),
        ({"presence_penalty": -2, "frequency_penalty": -1}, {}, {}),
        ({}, {"repetition_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({}, {"logit_bias": {"65": 100}}, {"logit_bias": {65: 100}}),
        ({}, {"regex": "[a-c]{5}"}, {"regex": "[a-c]{5}"}),
        ({}, {"chat_template_kwargs": {"mood": "Be kind."}}, {"chat_variables": {"mood": "Be kind."}}),
    ],
)
def test_each_field_reaches_the_sampler(client, llm, fields, extra, settings):
    reply = client.chat.completions.create(model=MODEL, messages=CHAT, max_tokens=16, extra_body=extra, **fields)
    assert reply.choices[0].message.content == llm.generate(CHAT, 16, **fields, **settings) != llm.generate(CHAT, 16)


def test_a_stop_string_or_the_end_token_ends_an_answer(client, causal_model):
    def ask(**fields):
        reply = client.completions.create(model=MODEL, prompt="Once", max_tokens=9, **fields)
        return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens

    ending = {"logit_bias": {str(causal_model[1].eos_token_id): 100}}
    assert ask(stop="cd", extra_body={"regex": "abcdefgh"}) == ("ab", "stop", 4)
    assert ask(**ending) == ("", "stop", 1)
    assert ask(**ending, extra_body={"min_tokens": 3})[1:] == ("stop", 4)
    assert ask(**ending, extra_body={"ignore_eos": True})[1:] == ("length", 9)


def test_completions_take_several_prompts_and_echo_them(client, llm):
    prompts = ["Once", "Twice upon"]
    expected = [prompt + llm.generate(prompt, 16) for prompt in prompts for _ in range(2)]
    reply = client.completions.create(model=MODEL, prompt=prompts, n=2, echo=True)
    assert [x.text for x in valid(Completion, reply).choices] == expected
    assert reply.usage.prompt_tokens == 14
    streamed = [""] * 4
    for chunk in client.completions.create(model=MODEL, prompt=prompts, n=2, echo=True, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_a_continued_text_keeps_the_space_that_sentencepiece_drops():
    tokenizer = make_tokenizer("llama", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    fields = {"model": "m", "max_tokens": 2, "logit_bias": {str(tokenizer.convert_tokens_to_ids("▁a")): 100}}
    continued = {"chat_template_kwargs": {"continue_final_message": True}}
    with serving({"m": with_tokenizer(tokenizer)}) as server, server.openai() as client:
        assert client.completions.create(prompt="b", echo=True, **fields).choices[0].text == "b a a"
        for extra, expected in ({}, "a a"), (continued, " a a"):
            reply = client.chat.completions.create(messages=CHAT, extra_body=extra, **fields)
            assert reply.choices[0].message.content == expected


def test_a_response_format_is_kept_to(client):
    class Verdict(pydantic.BaseModel):
        colour: Literal["blue", "grey"]
        is_sure: bool

    reply = client.chat.completions.parse(model=MODEL, messages=CHAT, response_format=Verdict, temperature=1, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    reply = client.chat.completions.create(
        model=MODEL, messages=CHAT, response_format={"type": "json_object"}, max_tokens=4
    )
    assert reply.choices[0].message.content.startswith("{")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_two_turn_tool_loop(client, llm, is_streamed):
    def turn(messages, **fields):
        fields |= {"model": MODEL, "messages": messages, "tools": [WEATHER], "parallel_tool_calls": False}
        if not is_streamed:
            return valid(ChatCompletion, client.chat.completions.create(**fields)).choices[0]
        with client.chat.completions.stream(**fields) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    first = turn(CHAT, tool_choice={"type": "function", "function": {"name": "weather"}})
    (call,) = first.message.tool_calls
    arguments = json.loads(call.function.arguments)
    assert (first.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert arguments["city"] in ("Oslo", "Łódź") and not first.message.content

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
    second = turn([*CHAT, first.message, result], max_tokens=12)
    asked = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}],
    }
    assert second.message.content == llm.generate([*CHAT, asked, result], 12, tools=[WEATHER]).text


def test_a_message_that_spells_a_control_token_stays_text(client):
    def count(content):
        messages = [{"role": "developer", "content": [{"type": "text", "text": content}]}]
        return client.chat.completions.create(model=MODEL, messages=messages, max_tokens=0).usage.prompt_tokens

    assert count("<end>") == count("<and>")


def test_clients_share_iterations_and_each_gets_its_answer_alone(server, llm, valve):
    bodies = [{"prompt": "ab" * n + "?", "max_tokens": 10, "temperature": 1, "seed": n} for n in range(8)]
    alone = [llm.generate(x["prompt"], 10, temperature=1, seed=x["seed"]) for x in bodies]
    before = llm.usage.iterations
    iterations = valve(llm._runner, "run")
    connections = [server.begin("/v1/completions", body) for body in bodies]
    wait_until(lambda: server.metric("sequences_running") + server.metric("sequences_waiting") == 8)
    iterations.open()
    assert [finish(x).json["choices"][0]["text"] for x in connections] == alone
    assert llm.usage.iterations - before <= 11


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_client_that_leaves_cancels_its_request(server, llm, valve, is_streamed):
    left = server.metric("requests_total", status=499)
    iterations = valve(llm._runner, "run")
    body = {"prompt": "Once", "max_tokens": 2000, "n": 2, "ignore_eos": True, "stream": is_streamed}
    connection = server.begin("/v1/completions", body)
    iterations.let_through(3)
    wait_until(lambda: iterations.calls == 4)
    assert server.metric("cache_pages_held") > 0
    connection.close()
    wait_until(lambda: server.metric("requests_total", status=499) == left + 1)
    iterations.open()
    wait_until(lambda: server.metric("cache_pages_held") == 0)
    assert (iterations.calls, server.metric("queue_length")) == (4, 0)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_failure_of_the_model_is_reported_and_logged(client, llm, monkeypatch, caplog, is_streamed):
    def fail(*_):
        raise RuntimeError("at /private/path")

    monkeypatch.setattr(llm._runner, "_call_engine", fail)
    with pytest.raises(openai.APIError, match="failed with RuntimeError") as raised:
        list(client.completions.create(model=MODEL, prompt="Once", stream=is_streamed))
    assert "/private/path" in caplog.text and "/private/path" not in str(raised.value)
    monkeypatch.undo()
    assert client.completions.create(model=MODEL, prompt="Once").usage.completion_tokens == 16


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": CHAT * 8193}, "messages", "at most 8192"),
        ({"messages": ["Hello"]}, "messages[0]", "a JSON object"),
        ({"stop": "x" * 257}, "stop", "at most 256"),
        ({"messages": [{"content": "x"}]}, "messages[0].role", "required"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "no file or URL"),
        ({"messages": [{"role": "user", "content": "x" * 3000}], "stream": True}, None, "context"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"temprature": 1}, "temprature", "does not support"),
        ({"logit_bias": {"99999": 1}}, None, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "can't set"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, None, "schema"),
        ({"model": "org/scorer"}, "model", "/v2/models"),
    ],
)
def test_a_bad_request_gets_openais_form_of_error(client, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        client.chat.completions.create(model=MODEL, messages=CHAT, extra_body=fields)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")


def test_a_request_cannot_name_a_model_to_load(client, llm, tmp_path):
    llm.save(tmp_path / "other.tg")
    with pytest.raises(openai.NotFoundError) as raised:
        client.chat.completions.create(model=str(tmp_path / "other.tg"), messages=CHAT)
    assert raised.value.code == "model_not_found"
