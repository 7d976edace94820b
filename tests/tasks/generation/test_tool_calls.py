"""Tool calls: how they are offered, parsed from each format and forced."""

import json
import random

import jsonschema
import pytest
from support.language_models import make_tokenizer, with_tokenizer

import tensorglass as tg
from tensorglass.tasks.generation.tool_calls.offer import Offer
from tensorglass.tasks.generation.tool_calls.parsing import CallParser

TIDE = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["m", "ft"]},
        "port": {"type": "string", "description": "Its name."},
        "days": {"$ref": "#/$defs/days"},
        "note": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
    },
    "required": ["port"],
    "$defs": {"days": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
CODE = {"type": "object", "properties": {"from": {"type": "string", "pattern": "^[A-C]{2}$"}}, "required": ["from"]}
SCHEMAS = {"tide": TIDE, "look-up": CODE, "now": {}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": x}} for name, x in SCHEMAS.items()]
CHAT = [{"role": "user", "content": "High water?"}]
BREST = ("tide", {"port": "Brest", "days": [True]})
NOW = ("now", {})
ARGUMENTS = json.dumps(BREST[1])
CALL = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
XML = "<tool_call>\n<function=tide>\n{}</function>\n</tool_call>"


def xml(**parameters):
    return XML.format("".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters.items()))


def parsed(pieces, is_parallel=True):
    parser = CallParser(Offer.parse(TOOLS, "auto", is_parallel), [1])
    parts = [parser.feed(piece, is_last=False) for piece in pieces] + [parser.feed("", is_last=True)]
    return "".join(text for text, _ in parts), [call for _, calls in parts for call in calls]


@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        (f'Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{{"name": "now"}}</tool_call>', "Wait.", [BREST, NOW]),
        (f"A <tool_call>{CALL}</tool_call> B ", "A B", [BREST]),
        (f"<tool_call>[{CALL}, {CALL}]", "", [BREST, BREST]),
        (f'<tool_call>{{"arguments": {json.dumps(ARGUMENTS)}, "name": "tide"}}', "", [BREST]),
        ('<tool_call>{"name":"tide","arguments":{"port":"}</tool_call>"}}', "", [("tide", {"port": "}</tool_call>"})]),
        (f' {{"name": "tide", "parameters": {ARGUMENTS}}}; {{"name": "now", "parameters": {{}}}}', "", [BREST, NOW]),
        (f'<|python_tag|>{{"type": "function", "name": "tide", "parameters": {ARGUMENTS}}}', "", [BREST]),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", [BREST, BREST]),
        (f"So[TOOL_CALLS]tide[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{{}}", "So", [BREST, NOW]),
        (xml(port="Brest", days="[true]") + "\n", "", [BREST]),
        (xml(port="7\n", note=12), "", [("tide", {"port": "7\n", "note": "12"})]),
        ("<function=now>\n</function>\n</tool_call>", "", [NOW]),
        (xml(note='"</parameter>"'), "", [("tide", {"note": "</parameter>"})]),
        ("[tide(port='Brest', days=[True]), now()]", "", [BREST, NOW]),
        ('<|tool_call_start|>[look-up(from="a,)")]<|tool_call_end|>', "", [("look-up", {"from": "a,)"})]),
        # None of these is a call.
        ("Low < high, <tool_ \n", None, []),
        (f"For example {CALL}", None, []),
        ('{"name": "tide", "height": 3}', None, []),
        ('<tool_call>{"name": "other", "arguments": {}}</tool_call>', None, []),
        ('<tool_call>{"name": "tide", "arguments": {"port": NaN}}</tool_call>', None, []),
        ('<tool_call>{"name": "tide", "arguments": {"port": "Br', None, []),
        ("[tide(port=open('x'))]", None, []),
        ("[tide('Brest')] [1, 2]", None, []),
        ("<tool_call>[]", None, []),
        (f"<tool_call>no</tool_call><tool_call>{CALL}", "<tool_call>no</tool_call>", [BREST]),
    ],
)
def test_calls_are_found_however_the_text_is_cut_up(written, text, calls):
    whole = parsed([written])
    assert whole[0] == (written if text is None else text)
    assert [(call.name, call.arguments) for call in whole[1]] == calls
    assert len({call.id for call in whole[1]}) == len(calls)
    draw = random.Random(0)
    for count in 1, 2, 3, 5, 8, len(written):
        cuts = sorted(draw.sample(range(len(written)), count))
        assert parsed([written[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == whole


def test_text_and_calls_are_not_held_back_once_they_are_certain():
    parser = CallParser(Offer.parse(TOOLS, "auto", True), [1])
    assert parser.feed('{"height', is_last=False) == ('{"height', [])
    assert parser.feed('": 3} <tool', is_last=False) == ('": 3}', [])
    assert len(parser.feed(f"_call>{CALL}", is_last=False)[1]) == 1
    assert len(parsed([f"[{CALL}, {CALL}]"], is_parallel=False)[1]) == 1


@pytest.fixture(scope="module")
def tokenizer():
    made = make_tokenizer("gpt2", chat_template="{% for m in messages %}{{ m.role + ':' + m.content }}|{% endfor %}")
    made.add_special_tokens({"additional_special_tokens": ["[TOOL_CALLS]", "[ARGS]", "<|python_start|>"]})
    made.add_tokens(["<tool_call>", "</parameter>"])
    return made


@pytest.fixture(scope="module")
def llm(tokenizer):
    return with_tokenizer(tokenizer)


def in_format(sign):
    return {"chat_template": f"{{# tools tool_calls {sign} #}}{{{{ messages[0].content }}}}"}


@pytest.mark.parametrize(
    ("sign", "start"),
    [
        ("<tool_call>", '<tool_call>\n{"name": "tide", "arguments": {'),
        ("<function=", "<tool_call>\n<function=tide>\n<parameter="),
        ("[TOOL_CALLS]", "[TOOL_CALLS]"),
        ("[ARGS]", "[TOOL_CALLS]tide[ARGS]{"),
        ("<|python_start|>", "<|python_start|>"),
        ("func_name1(", "[tide("),
        ('"parameters": ', '{"name": "tide", "parameters": {'),
    ],
)
def test_a_forced_call_is_valid_and_in_the_templates_format(llm, tokenizer, sign, start):
    # A random model needs a nudge to end its strings.
    ends = dict.fromkeys(tokenizer.convert_tokens_to_ids(['"', "</parameter>"]), 4)
    settings = {"tools": TOOLS, "chat_variables": in_format(sign), "temperature": 1, "seed": 0, "logit_bias": ends}
    names = set()
    for answer in llm.generate(CHAT, 400, tool_choice="required", n=12, **settings):
        if answer.finish_reason != "length":
            assert answer.finish_reason == "tool_calls" and not answer.text
        for call in answer.tool_calls:
            jsonschema.validate(call.arguments, SCHEMAS[call.name])
            assert call.arguments.keys() <= SCHEMAS[call.name].get("properties", {}).keys()
            names.add(call.name)
    assert names == set(SCHEMAS)
    request = llm.submit(CHAT, 400, tool_choice={"type": "function", "function": {"name": "tide"}}, **settings)
    streamed = [call for part in request for call in part.tool_calls]
    assert [call.name for call in streamed] == ["tide"] and streamed == request.result().tool_calls
    assert tokenizer.decode(request.tokens).lstrip().startswith(start) and request.finish_reason == "tool_calls"


def reciting(tokenizer, text):
    """Make a callback under which a model says `text` where it may, and then ends."""
    remaining = tokenizer.encode(text)

    def recite(_, logits):
        logits[remaining.pop(0) if remaining else tokenizer.eos_token_id] += 100

    return recite


@pytest.mark.parametrize(
    ("sign", "is_parallel", "count"), [("<tool_call>", True, 2), ("<tool_call>", False, 1), ("", True, 1)]
)
def test_several_calls_are_forced_only_from_a_model_that_knows_tools(llm, tokenizer, sign, is_parallel, count):
    said = reciting(tokenizer, "\n".join(['<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'] * 2))
    settings = {"parallel_tool_calls": is_parallel, "chat_variables": in_format(sign), "logits_callback": said}
    answer = llm.generate(CHAT, 200, tools=TOOLS, tool_choice="required", **settings)
    assert len(answer.tool_calls) == count and answer.finish_reason == "tool_calls"


def test_a_chosen_call_goes_back_into_a_chat_whose_template_ignores_tools(llm, tokenizer):
    def now():
        """Tell the time."""

    said = reciting(tokenizer, "Wait.[TOOL_CALLS]now[ARGS]{}<over>")
    answer = llm.generate(CHAT, tools=[now], logits_callback=said)
    assert (answer.text, answer.finish_reason) == ("Wait.", "tool_calls")
    chat = [*CHAT, answer.message, {"role": "tool", "content": "14:05"}, {"role": "tool", "content": "UTC"}]
    prompt = tokenizer.decode(llm.submit(chat, 0, tools=[now]).prompt_tokens)
    assert '"description": "Tell the time."' in prompt.partition("High water?")[0]
    assert prompt.endswith(
        'High water?|assistant:Wait.\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>|'
        "user:The tool returned: 14:05\nThe tool returned: UTC|"
    )


def test_a_template_that_reads_tools_gets_them_unless_none_may_be_called(llm, tokenizer):
    template = "{{ tools | tojson }}{{ messages[0].tool_calls[0].function.arguments.port }}"
    chat = [{"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": ARGUMENTS}}]}]
    for choice, shown in ("auto", TOOLS), ("none", None):
        settings = {"chat_variables": {"chat_template": template}, "logits_callback": reciting(tokenizer, CALL)}
        request = llm.submit(chat, 99, tools=TOOLS, tool_choice=choice, **settings)
        assert tokenizer.decode(request.prompt_tokens) == f"{json.dumps(shown)}Brest"
        assert request.result().text == ("" if shown else CALL)


@pytest.mark.parametrize(("sign", "opening"), [("", "So <tool_call>"), ("[ARGS]", "So [TOOL_CALLS]")])
def test_a_strict_tool_or_a_constraint_leaves_the_choice_but_not_the_arguments_free(llm, tokenizer, sign, opening):
    strict = [{"name": "look-up", "parameters": CODE, "strict": True}]

    def ask(text, **settings):
        settings |= {"logits_callback": reciting(tokenizer, text), "chat_variables": in_format(sign)}
        return llm.generate(CHAT, 200, tools=strict, parallel_tool_calls=False, **settings)

    assert ask("No need.").text == "No need." and ask("12", regex=r"\d+").text == "12"
    for answer, text in (ask(opening), "So"), (ask(opening[3:], regex=r"\d+"), ""):
        jsonschema.validate(answer.tool_calls[0].arguments, CODE)
        assert answer.text == text


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tools": TOOLS, "tool_choice": "ebb"}, "'look-up'"),
        ({"tools": [], "tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [{"name": 'a"b'}]}, "name"),
        ({"tools": [{"type": "search"}]}, "Only functions"),
        ({"tools": [{"name": "a", "parameters": {"type": "array"}}]}, "object"),
        ({"tools": [{"name": "a", "parameters": {"not": {}}}], "tool_choice": "a"}, '"not"'),
        ({"tools": TOOLS, "chat_variables": {"tools": TOOLS}}, "twice"),
    ],
)
def test_wrong_tools_are_refused(llm, settings, reason):
    with pytest.raises(tg.OptionError, match=reason):
        llm.submit(CHAT, **settings)
