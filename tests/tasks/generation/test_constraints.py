"""Answers under a JSON schema, a regular expression or a grammar. `jsonschema` and `re` are the oracles."""

import json
import re
import sys

import jsonschema
import numpy as np
import pytest
from support import encoder_decoders
from support.language_models import make_tokenizer, with_tokenizer

import tensorglass as tg
from tensorglass.tasks.generation.constraints.grammar import Grammar
from tensorglass.tasks.generation.constraints.matching import GrammarCompiler

SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "maxLength": 4},
        "height": {"type": "integer", "minimum": -3, "maximum": 120},
        "tides": {"type": "array", "items": {"$ref": "#/$defs/tide"}, "maxItems": 3, "uniqueItems": False},
        "id": {"type": "integer", "minimum": 0, "maximum": 2**63 - 1},
    },
    "required": ["port", "height", "tides"],
    "additionalProperties": False,
    "$defs": {"tide": {"enum": ["low", "high", "étale", None]}},
}


@pytest.fixture(scope="module")
def llm(llama):
    return llama[1]()


def test_sampled_answers_are_valid_under_a_schema(llm):
    requests = llm.submit("Tides:", 240, json_schema=SCHEMA, temperature=1, seed=0, n=20)
    finished = [request.result() for request in requests if request.result() and request.finish_reason == "stop"]
    assert len(set(finished)) > 15
    for text in finished:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"regex": r"^\d{2}/\w( é|😀)$"}, r"\d\d/\w( é|😀)"),
        ({"regex": "[ab]{3}", "min_new_tokens": 30}, "[ab]{3}"),
        ({"regex": "a{0,9}", "min_new_tokens": 30}, "a{9}"),
        ({"regex": "[ab]{3}", "logit_bias": {77: 1000, 0: 1000}}, "[ab]{3}"),
        ({"regex": "[ab]{3}", "logits_callback": lambda _, logits: np.zeros_like(logits)}, "[ab]{3}"),
        ({"regex": "[ab]{3}", "stop_tokens": [77]}, "[ab]{3}"),
        ({"regex": ""}, ""),
        ({"grammar": 'start: "(" rule0 ")"\nrule0: /[xy]/ | "z" "z"'}, r"\(([xy]|zz)\)"),
        ({"grammar": 'root ::= digit "+" digit\ndigit ::= [0-9]'}, r"\d\+\d"),
    ],
)
def test_answers_match_a_pattern_whatever_else_is_set(llm, settings, pattern):
    for request in llm.submit("Say", 40, temperature=1, seed=0, n=4, **settings):
        assert re.fullmatch(pattern, request.result(), re.ASCII) and request.finish_reason == "stop"


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(x, marks=pytest.mark.long) for x in ("gpt2", "t5", "bert"))]
)
def test_the_decoded_text_matches_although_tokenizers_drop_and_clean_up_spaces(family):
    llm = with_tokenizer(make_tokenizer(family))
    for pattern in r"[an]{2} n", "[an]" if family == "bert" else r" [an] \.":
        for text in llm.generate("a", 30, regex=pattern, temperature=1, seed=0, n=12):
            assert re.fullmatch(pattern, text)
    if family != "gpt2":  # The model may begin with the token that it would choose unconstrained.
        spaced = make_tokenizer(family).encode("a")[0]
        assert llm.submit("a", regex="a", logit_bias={spaced: 50}, logprobs=0).result().tokens[0] == spaced
    if family == "t5":
        for impossible in "é", "aé":
            with pytest.raises(tg.OptionError, match="none of the model's tokens"):
                llm.generate("a", regex=impossible)


def test_a_constraint_bans_exactly_the_tokens_that_lead_nowhere_in_any_order_of_calls(llm):
    words = ["asa asa", "asb", "bé"]
    tokenizer = llm._maker.prompts.tokenizer
    grammar = Grammar(tokenizer)
    compiled = GrammarCompiler(tokenizer, 300).compile(grammar, grammar.regex("|".join(words)), "regex")
    constraint = compiled.constraint(first=1, stop_tokens=[0])
    texts = [tokenizer.decode([token]) for token in range(300)]
    for begun in "as", "asa ", "a", "", "asb", "asa asa", "asa ":
        scores = np.zeros(300, np.float32)
        constraint([5, *tokenizer.encode(begun)], scores)
        expected = [n for n, text in enumerate(texts) if text and any(x.startswith(begun + text) for x in words)]
        assert np.flatnonzero(scores == 0).tolist() == ([0] if begun in words else expected)


def test_speculation_preemption_and_the_batch_change_no_constrained_answer(llama, llm):
    prompts = [f"{word} " + "asa btb " * 6 for word in ("one", "two", "three", "four")]
    settings = {"regex": "(asa btb |cuc ){12}", "temperature": 1, "seed": 3, "repetition_penalty": 1.2, "logprobs": 2}
    alone = [llm.generate(prompt, 100, **settings) for prompt in prompts]
    cramped = llama[1](cache_bytes=llm.usage.page_bytes * 10, max_batch_tokens=24)
    assert cramped.generate(prompts, 100, speculate=True, **settings) == alone
    assert cramped.usage.preemptions
    before = llm.usage.iterations
    assert llm.generate(prompts[0], 100, speculate=True, **settings) == alone[0]
    assert llm.usage.iterations - before < len(alone[0].tokens)


def test_beams_find_the_likeliest_answer_that_matches(llm):
    prompt = llm.submit("Say", 0).prompt_tokens
    tokenizer = llm._maker.prompts.tokenizer

    def log_probability(text):
        answer = [*tokenizer.encode(text), 0]
        logits = llm.logits(prompt + answer[:-1])[len(prompt) - 1 :].astype(np.float64)
        return (logits[range(len(answer)), answer] - np.log(np.exp(logits).sum(-1))).sum()

    best = max((f"{a}{b}{c}" for a in "12" for b in "34" for c in "56"), key=log_probability)
    assert llm.generate("Say", regex="[12][34][56]", num_beams=8) == best


@pytest.mark.long
def test_an_encoder_decoder_is_constrained_after_its_forced_token_and_is_not_forced_to_end():
    tokenizer = make_tokenizer("gpt2")
    model = encoder_decoders.build("bart")
    ids = {"forced_bos_token_id": 257, "forced_eos_token_id": 256, "eos_token_id": 256}
    model.generation_config.update(**ids)
    llm = tg.LanguageModel(model, tokenizer=tokenizer)
    for settings in {}, {"num_beams": 3}, {"temperature": 1, "logprobs": 1}:
        request = llm.submit("Tides", regex=r"\d{4}", **settings)
        request.result()
        assert re.fullmatch(r"\d{4}", request.answer.text) and request.tokens[0] == 257
    cut = llm.submit("Tides", 4, regex=r"\d{4}")
    assert len(cut.result()) == 3 and cut.finish_reason == "length"


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0, "maximum": 0.5},
        {"minimum": 1, "exclusiveMinimum": True, "maximum": 1.25},
        {"minimum": -1.5, "exclusiveMaximum": -1},
    ],
)
def test_an_exclusive_bound_is_never_the_answer(llm, bounds):
    # The bias ends each answer as soon as it may.
    number = float(llm.generate("Say", json_schema={"type": "number", **bounds}, logit_bias={0: 1000}))
    assert number % 1 and bounds.get("minimum", 0) <= number <= bounds.get("maximum", -1)


def test_a_keyword_that_asks_for_nothing_is_accepted(llm):
    schema = {"type": "object", "propertyNames": {"type": "string"}, "uniqueItems": False, "maxProperties": 0}
    assert json.loads(llm.generate("Say", json_schema=schema)) == {}


def test_a_pydantic_model_stands_for_its_schema(llm):
    pydantic = pytest.importorskip("pydantic")
    tide = pydantic.create_model("Tide", is_low=(bool, ...), hour=(int, pydantic.Field(gt=0, le=24)))
    assert tide.model_validate_json(llm.generate("Say", 200, json_schema=tide, logit_bias={0: 1000}), strict=True)


def test_a_long_chain_of_rules_or_references_overflows_no_stack(llm):
    rules = ["start: r0", *(f"r{n}: r{n + 1}" for n in range(6000)), 'r6000: "7"']
    definitions = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(2500)} | {"d2500": {"const": 7}}
    assert llm.generate("Say", grammar="\n".join(rules)) == "7"
    assert llm.generate("Say", json_schema={"$ref": "#/$defs/d0", "$defs": definitions}) == "7"


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"properties": {"a": {"$ref": "other.json"}}}}, "nothing is ever fetched"),
        ({"json_schema": {"items": {"const": 2**63 + 1}}}, "const"),
        ({"json_schema": {"minimum": 2**60}}, "minimum"),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 2}}, "Unsatisfiable"),
        ({"json_schema": {"enum": [[[0] * 1000] * 1000] * 1000}}, "too large"),
        ({"json_schema": {"$ref": "#/parts/a", "parts": {"a": {"const": 2**63 + 1}}}}, "const"),
        ({"json_schema": {"properties": {f"p{n}": {} for n in range(1001)}}}, "1,000 names"),
        ({"json_schema": {"allOf": [{"multipleOf": 9973}, {"multipleOf": 99.67}]}}, "multipleOf"),
        ({"json_schema": {"multipleOf": True}}, "multipleOf"),
        ({"grammar": 'start: %json {"multipleOf": 999983}'}, "multipleOf"),
        ({"json_schema": nested(5000)}, "nested"),
        ({"json_schema": {"const": float("nan")}}, "only JSON"),
        ({"json_schema": {"const": "\ud800"}}, "json_schema"),
        ({"json_schema": "{}"}, "dict"),
        ({"json_schema": {}, "regex": "a"}, "one constraint"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "\ud800"}, "regex"),
        ({"regex": "a" * 100_001}, "too large"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "neither"}, "GBNF"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(llm, settings, reason):
    with pytest.raises(tg.OptionError, match=reason):
        llm.submit("Say", **settings)


def test_the_extra_is_named_if_llguidance_is_missing(llm, monkeypatch):
    monkeypatch.delitem(sys.modules, GrammarCompiler.__module__)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(tg.UnsupportedSystem, match="'constraints'"):
        llm.generate("Say", regex="a")
