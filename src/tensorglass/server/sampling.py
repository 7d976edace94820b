"""The fields that chats and plain completions share, and the library's settings that they stand for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tensorglass.server.bodies import FailFast, RequestFields
from tensorglass.server.glass_box import TensorNames
from tensorglass.server.limits import ServerLimits
from tensorglass.server.refusals import HttpRefusal, over_limit
from tensorglass.server.responses import to_json

# These two are looked at for each token, on the thread that runs everyone's batch.
MAX_STOP_STRINGS = 16
MAX_BIASED_TOKENS = 1024
# The fields whose names and meanings are the library's.
_PASSED_ON = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("skip_special_tokens", "regex", "grammar"),
)

NonNegative = Annotated[int, Field(ge=0, lt=1 << 31)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_StopString = Annotated[str, Field(max_length=256)]
_Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class _StreamOptions(RequestFields):
    ignored = ("include_obfuscation",)
    include_usage: bool = False


class _NamedSchema(RequestFields):
    ignored = ("name", "description", "strict")  # Every schema is strict.
    definition: dict[str, Any] = Field(default_factory=dict, alias="schema")


class _ResponseFormat(RequestFields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def as_json_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise HttpRefusal(400, "A response_format of this type needs a json_schema.", param="response_format")
        return self.json_schema.definition


class SamplingBody(RequestFields):
    """How a request's answers are drawn. What it leaves out is the model's own default."""

    ignored: ClassVar[tuple[str, ...]] = ("user",)

    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Annotated[int, Field(ge=1)] = 1
    max_tokens: NonNegative | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[FailFast[_Biases], Field(max_length=MAX_BIASED_TOKENS)] = Field(default_factory=dict)
    seed: int | None = None
    stop: Annotated[list[_StopString], Field(max_length=MAX_STOP_STRINGS)] | _StopString = Field(default_factory=list)
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    # OpenAI has none of the rest.
    top_k: NonNegative | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: NonNegative | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    regex: str | None = None
    grammar: str | None = None
    tensors: TensorNames = Field(default_factory=list)

    def settings(self, limits: ServerLimits) -> dict[str, Any]:
        """Give the keywords for `LanguageModel.submit`."""
        schema = self.response_format.as_json_schema()
        for param, constraint in ("response_format", schema), ("regex", self.regex), ("grammar", self.grammar):
            check_schema_size(param, constraint, limits)
        stop_strings = [self.stop] if isinstance(self.stop, str) else self.stop
        settings = {name: getattr(self, name) for name in _PASSED_ON} | {
            "generation_config": "model",
            "json_schema": schema,
            "min_new_tokens": self.min_tokens,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()} or None,
            "seed": None if self.seed is None else self.seed % (1 << 63),  # OpenAI's may be negative.
            "stop": [text for text in stop_strings if text] or None,
            "stop_tokens": () if self.ignore_eos else None,
        }
        if self.top_p == 0:  # That leaves only the likeliest token.
            settings |= {"top_p": None, "temperature": 0}
        return {name: value for name, value in settings.items() if value is not None}


def check_schema_size(param: str, value: Any, limits: ServerLimits) -> None:
    """Refuse a schema, a grammar or a list of tools that would take long to compile."""
    if value is not None and (size := len(to_json(value))) > limits.max_schema_bytes:
        raise over_limit(400, f"{param} has {size:,} bytes", "max_schema_bytes", limits.max_schema_bytes, param)
