"""Each dot, bar, circle, box, row and name on the report page opens the steps that it stands for."""

import pytest
import torch
from support.helpers import Block
from support.pages import chain, chosen_steps, listed_steps, onnx_chain, profile_of, report_of
from torch import nn

import tensorglass as tg


def steps_of_dots(page, comparison):
    opened = {}
    for layer, dot in zip(comparison.layers, page.locator("#errors circle").all(), strict=True):
        dot.dispatch_event("click")
        opened[layer.name] = chosen_steps(page)
    return opened


@pytest.fixture
def page(visit, tmp_path):
    """The page of six equal layers, of which layer 4 diverges."""
    model, x = chain()
    engine = tg.compile(model, (x,))
    model[4].bias += 1
    return visit(report_of(engine, tmp_path, tg.compare(engine, model, (x,)), profile_of((engine, x))))


def test_a_dot_opens_its_layer(page):
    page.fill("#search", "nothing has this")
    page.locator("#errors circle").nth(4).click()
    assert chosen_steps(page) == listed_steps(page) == [4]
    assert page.locator("#tree button.linked").all_inner_texts() == ["4"]
    page.click("#show-all")
    assert (listed_steps(page), chosen_steps(page)) == ([0, 1, 2, 3, 4, 5], [4])


def test_a_bar_opens_its_step(page):
    page.locator("#timeline rect").nth(4).dispatch_event("click")
    assert chosen_steps(page) == [4]


def test_a_step_marks_its_dot_and_its_bar(page):
    page.locator("#steps tbody tr").nth(3).click()
    for marks in "#errors circle", "#timeline rect":
        linked = page.eval_on_selector_all(marks, "marks => marks.map((x) => x.classList.contains('linked'))")
        assert [n for n, is_linked in enumerate(linked) if is_linked] == [3]


def test_circles_rows_and_boxes_open_their_steps(visit, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Softmax(-1), nn.Linear(8, 3))
    x = torch.randn(4, 8)
    engine = tg.compile(model, (x,), deny=["aten.gelu"])
    page = visit(report_of(engine, tmp_path, profile=profile_of((engine, x))))
    first, gelu, second, softmax, last = listed_steps(page)
    shared, _, softmax_kernel, last_kernel = (kernel.name for kernel in engine.report.kernels)
    for name, steps in {shared: [first, second], "aten.gelu": [gelu], softmax_kernel: [softmax]}.items():
        page.locator("#times td:first-child").get_by_text(name).click()
        assert listed_steps(page) == steps
    page.locator("#roofline circle", has_text=last_kernel).dispatch_event("click")
    assert listed_steps(page) == [last]
    page.locator("#memory rect", has_text="2:aten.linear:").dispatch_event("click")
    assert chosen_steps(page) == [second]
    page.locator("#tree button").get_by_text("1", exact=True).click()
    assert chosen_steps(page) == [gelu]


def test_fused_repeated_and_unchanged_tensors_open_the_step_that_computes_them(visit, tmp_path):
    model, x = Block(), torch.randn(5, 8)
    engine = tg.compile(model, (x,))
    comparison = tg.compare(engine, model, (x,))
    page = visit(report_of(engine, tmp_path, comparison))
    assert [kernel.modules[0] for kernel in engine.report.kernels] == ["q", "", "up", "norm"]
    expected = {"q": [0], "k": [0], "act": [1], "up": [2], "act@1": [2], "skip": [0], "norm": [3], "output": [3]}
    assert steps_of_dots(page, comparison) == expected
    page.locator("#tree button").get_by_text("act@1").click()
    assert chosen_steps(page) == [2]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.after(torch.cond(x.sum() > 0, lambda y: y.softmax(-1), lambda y: y.cumsum(-1), (self.before(x),)))


def test_steps_keep_their_numbers_around_branches(visit, tmp_path):
    model, x = Gated(), torch.ones(4, 8)
    engine = tg.compile(model, (x,))
    page = visit(report_of(engine, tmp_path, profile=profile_of((engine, x))))
    last = listed_steps(page)[-1]
    page.locator("#timeline rect").last.dispatch_event("click")
    assert chosen_steps(page) == [last]


@pytest.fixture
def onnx_page(visit, tmp_path):
    model, x = onnx_chain()
    engine = tg.compile(model)
    comparison = tg.compare(engine, tg.compile(onnx_chain(changed=1)[0]), (x,))
    return visit(report_of(engine, tmp_path, comparison)), comparison


def test_every_dot_of_an_onnx_model_opens_its_step(onnx_page):
    expected = {f"/layers.{n}/{kind}_output_0": [n] for n in range(3) for kind in ("MatMul", "Add", "Tanh")}
    assert steps_of_dots(*onnx_page) == expected


@pytest.mark.parametrize("text", ["layers.1", "/layers.1/MatMul_output_0"])
def test_an_onnx_name_is_spelled_one_way(onnx_page, text):
    page, comparison = onnx_page
    page.fill("#search", text)
    assert listed_steps(page) == [1]
    assert page.locator("#tree button").all_inner_texts()[:3] == ["layers", "1", comparison.first.name]
    assert comparison.first.name in page.inner_text("#kernel")


def test_an_input_opens_the_step_that_reads_it_where_its_operator_takes_several(visit, tmp_path):
    """The first step pads the input, and the second convolves that copy."""
    engine = tg.compile(nn.Sequential(nn.Conv2d(3, 8, 5, 5, 1)), (torch.randn(2, 3, 16, 16),))
    page = visit(report_of(engine, tmp_path))
    assert len(listed_steps(page)) > 1
    page.locator("#tree button").get_by_text("input", exact=True).click()
    assert listed_steps(page) == [0]
