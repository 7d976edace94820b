"""One tiny model of each kind, and a server that has them all."""

import warnings

import pytest
import torch
from support import language_models, speech, text_models
from support.serving import Valve, serving

import tensorglass as tg

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if tools %}tools: {{ tools | tojson }}{% endif %}{{ mood }}assistant:"
)


@pytest.fixture(scope="package")
def causal_model():
    tokenizer = language_models.make_tokenizer("gpt2", chat_template=TEMPLATE)
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 2048, "vocab_size": len(tokenizer)}
    return language_models.build("llama", eos_token_id=tokenizer.eos_token_id, **sizes), tokenizer


@pytest.fixture(scope="package")
def llm(causal_model):
    model, tokenizer = causal_model
    return tg.LanguageModel(model, tokenizer=tokenizer, threads=1)


@pytest.fixture(scope="package")
def plain_model():
    class Scorer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(10, 4)
            self.head = torch.nn.Linear(4, 2)

        def forward(self, ids, shift):
            scores = self.head(self.table(ids)) + shift
            return {"scores": scores, "signs": scores > 0}

    return Scorer().eval().requires_grad_(False)


@pytest.fixture(scope="package")
def engine(plain_model):
    example = (torch.arange(3), torch.ones(2))
    return tg.compile(plain_model, example, dynamic_shapes=({0: torch.export.Dim("n")}, None), threads=1)


@pytest.fixture(scope="package")
def embedder(tmp_path_factory):
    return tg.Embedder(text_models.sentence_model(tmp_path_factory.mktemp("embedder")), threads=1)


@pytest.fixture(scope="package")
def reranker(tmp_path_factory):
    return tg.Reranker(text_models.cross_encoder(tmp_path_factory.mktemp("reranker")), threads=1)


@pytest.fixture(scope="package")
def transcriber():
    return tg.Transcriber(speech.tiny_whisper(), tokenizer=speech.byte_tokenizer(), threads=1)


@pytest.fixture(scope="package")
def server(llm, engine):
    with serving({"org/chat": llm, "org/scorer": engine}) as endpoint:
        yield endpoint


@pytest.fixture(autouse=True)
def older_routes():
    """The official client calls some of the routes deprecated, and people still use them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)
        yield


@pytest.fixture
def client(server):
    with server.openai() as client:
        yield client


@pytest.fixture
def valve(monkeypatch):
    """`valve(owner, name)` shuts a method's valve, which opens when the test ends at the latest."""
    valves = []

    def shut(owner, name):
        valves.append(Valve(monkeypatch, owner, name))
        return valves[-1]

    yield shut
    for each in valves:
        each.open()
