"""Every module's output can be found: in a buffer once some step has run, or else in the traced graph."""

import torch
from helpers import assert_same
from torch import nn

import tensorglass as tg
from tensorglass.api import backend
from tensorglass.program.program import Storage
from tensorglass.runtime.tensors import read_view


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.up = nn.Linear(8, 6), nn.Linear(8, 6), nn.Linear(5, 8)
        self.act, self.skip, self.norm = nn.ReLU(), nn.Identity(), nn.LayerNorm(8)

    def forward(self, x):
        y = self.act(self.up(self.act(self.q(x) @ self.k(x).T)))
        y += self.skip(x)
        return self.norm(y)


def test_stored_outputs_are_read_between_two_production_steps():
    model, x = nn.Sequential(Block(), Block()), torch.randn(5, 8)
    engine = tg.compile(model, (x,), strict=True)
    seen = {}
    for path, module in list(model.named_modules())[1:]:
        module.register_forward_hook(lambda m, a, y, path=path: seen.update({path + "@1" * (path in seen): y.clone()}))
    model(x)
    assert set(engine.tensor_names) == {"input", *seen}

    program, executable = engine._variants.runner.program, engine._variants.runner.executable
    layout, out = executable.layout({}, 1), torch.empty(5, 8)
    frame = executable.begin(layout, engine._variants.weight_address, 0, [x.data_ptr(), out.data_ptr()])
    stored = {name: at for name, at in program.names.items() if program.buffers[at.buffer].storage is not Storage.INPUT}
    done = 0
    for name, at in sorted(stored.items(), key=lambda item: item[1].steps):
        done = executable.run(frame, done, at.steps)
        in_arena = program.buffers[at.buffer].storage is Storage.ARENA
        memory = frame.arena.bytes[layout.offsets[at.buffer] :] if in_arena else out.numpy().ravel().view("uint8")
        assert_same(torch.from_numpy(read_view(memory, program.buffers[at.buffer].type, at.view, {})), seen[name])
    assert {"0.q", "0.k", "0.act", "0", "1.skip"} <= set(stored)
    assert "0.up" not in program.names  # Fused with its activation, so only the traced graph has it.
    assert engine._variants.traced().names["0.up"].node.sources[0].module == "0.up"


def test_the_backend_finds_module_outputs_too(dynamo, monkeypatch):
    graphs, import_graph = [], backend.import_graph
    monkeypatch.setattr(backend, "import_graph", lambda *a: graphs.append(import_graph(*a)) or graphs[-1])
    dynamo(nn.Sequential(Block(), Block()))(torch.randn(5, 8))
    names = graphs[0].graph.names
    assert {"0", "0.q", "0.act", "0.act@1", "1.up", "1.norm"} <= set(names)
    assert names["0.act"].view.shape == (5, 5)
    assert names["0.act@1"].view.shape == (5, 8)
