"""Collects the Lark rules of one request's constraint into the definition that llguidance reads."""

import contextlib
import json
import re
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from tensorglass.errors import OptionError
from tensorglass.tasks.generation.constraints.schemas import MAX_CHARACTERS, check_schema, json_rule
from tensorglass.tasks.tokenizer import Tokenizer


class Grammar:
    """A grammar under construction. Each method returns a Lark expression, for use in further rules."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []
        self._subgrammars: list[dict[str, str]] = []

    def rule(self, body: str, attribute: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def text(self, text: str) -> str:
        """Match exactly `text`. If that spells a special token, only the token matches."""
        if self._tokenizer.added_tokens.get(text):
            return f"<[{self._tokenizer.id_of(text)}]>"
        return json.dumps(text, ensure_ascii=False) if text else ""

    def any_text(self) -> str:
        return "/(?s:.*)/"

    def text_through(self, end: str) -> str:
        """Match any text, up to and with the first `end`."""
        is_special = self._tokenizer.added_tokens.get(end)
        return self.rule(f"{self.any_text()} {self.text(end)}", "" if is_special else "[lazy]")

    def json(self, schema: Any, name: str) -> str:
        """Match JSON that is valid under `schema`, which errors call `name`."""
        return self.rule(json_rule(schema, name))

    def regex(self, pattern: str) -> str:
        """Match all of the text with `pattern`, whose classes of digits, letters and spaces are ASCII's."""
        _check_source(pattern, "regex")
        return self.rule(f"/{llguidance.regex_to_lark(pattern, 'dws')}/" if pattern else '""')

    def subgrammar(self, source: str) -> str:
        """Match a whole grammar in Lark's syntax or GBNF. Its rules' names stay its own."""
        _check_source(source, "grammar")
        try:
            lark = any_to_lark(source)
        except Exception as error:  # The converter raises nothing more exact.
            raise OptionError(f"grammar has no Lark rule 'start', and is not GBNF either: {error}") from None
        for inline in re.finditer(r"%json\s*", lark):
            # llguidance reports a schema that is not JSON.
            with contextlib.suppress(json.JSONDecodeError, RecursionError):
                check_schema(json.JSONDecoder().raw_decode(lark, inline.end())[0], "A schema in grammar")
        name = f"given{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, "lark_grammar": lark})
        return self.rule(f"@{name}")

    def definition(self, start: str) -> str:
        """Write the grammar whose first rule is `start`."""
        # By default, where the grammar leaves no choice of text, llguidance also leaves none of its tokenization.
        lark = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._subgrammars]})


def _check_source(source: str, name: str) -> None:
    if len(source) > MAX_CHARACTERS:
        raise OptionError(f"{name} is too large: it may have {MAX_CHARACTERS:,} characters, and has {len(source):,}.")
    if surrogate := re.search("[\ud800-\udfff]", source):
        raise OptionError(f"{name} is not valid Unicode, at character {surrogate.start()}.")
