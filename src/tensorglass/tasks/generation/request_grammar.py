"""Compiles the grammar that a request's answer must match, from its constraint and its tools. This needs llguidance."""

from tensorglass.tasks.generation.constraints.grammar import Grammar
from tensorglass.tasks.generation.constraints.matching import CompiledGrammar, GrammarCompiler
from tensorglass.tasks.generation.settings import Settings
from tensorglass.tasks.generation.tool_calls.forcing import CallGrammar
from tensorglass.tasks.generation.tool_calls.formats import Format
from tensorglass.tasks.generation.tool_calls.offer import Offer


def compile_request_grammar(
    compiler: GrammarCompiler, settings: Settings, offer: Offer | None, form: Format
) -> CompiledGrammar:
    """Allow the text that the settings describe, unless a tool must be called, and valid calls of those that may be."""
    grammar = Grammar(compiler.tokenizer)
    name = settings.constraint_name
    if offer is None or not offer.parameters:
        return compiler.compile(grammar, _text_rule(grammar, settings), name)
    calls = CallGrammar(grammar, offer, form)
    if offer.must_call:
        return compiler.compile(grammar, calls.calls(), "The tools' schemas")
    if not name:
        return compiler.compile(grammar, calls.text_or_calls(), "The tools' schemas")
    either = f"{_text_rule(grammar, settings)} | {calls.calls()}"
    return compiler.compile(grammar, either, f"{name} or the tools' schemas")


def _text_rule(grammar: Grammar, settings: Settings) -> str:
    if settings.regex is not None:
        return grammar.regex(settings.regex)
    if settings.grammar is not None:
        return grammar.subgrammar(settings.grammar)
    return grammar.json(settings.json_schema, "json_schema")
