"""The stored keys are spelled out in the schema, apart from the names of the classes and their fields."""

import dataclasses

import pytest
from support.paths import ROOT

from tensorglass.ir.sizes import Symbol
from tensorglass.program import schema
from tensorglass.program.container import Container
from tensorglass.program.encoding import decode, encode, record

FIXTURES = sorted((ROOT / "tests/fixtures").glob("*-1.tg"))
SECTIONS = {"interface": schema.INTERFACE, "graph": schema.graph_schema(), "code": schema.CODE}
DATACLASSES = {kind.tag: kind for kinds in SECTIONS.values() for kind in kinds if dataclasses.is_dataclass(kind.cls)}


@pytest.mark.parametrize("section", SECTIONS)
@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)
def test_a_released_file_is_written_again_byte_for_byte(path, section):
    stored = bytes(Container(path).section(section))
    assert encode(decode(stored, SECTIONS[section]), SECTIONS[section]) == stored


@pytest.mark.parametrize("kind", DATACLASSES.values(), ids=DATACLASSES)
def test_every_field_has_a_key(kind):
    class Spy:
        """Gives each attribute's name as its value."""

        def __getattr__(self, name):
            return name

    fields = {field.name for field in dataclasses.fields(kind.cls) if field.compare}
    fields -= {"library"} if kind.tag == "KernelStep" else set()  # It is read back from the symbol.
    written = {"".join(name) for name in kind.write(Spy()).values()}  # A tuple may be written item by item.
    assert written == fields


def test_renaming_a_class_and_a_field_changes_no_byte():
    @dataclasses.dataclass
    class Slide:
        taps: int
        before: int

    @dataclasses.dataclass
    class Window:
        size: int
        before: int

    old = [record("Slide", Slide, ["taps", "before"])]
    new = [record("Slide", Window, ["taps", "before"], renamed={"taps": "size"})]
    assert encode(Window(3, 1), new) == encode(Slide(3, 1), old)
    assert decode(encode(Slide(3, 1), old), new) == Window(3, 1)


def test_a_class_that_the_schema_lacks_is_neither_written_nor_built():
    @dataclasses.dataclass
    class Stranger:
        name: str

    with pytest.raises(TypeError, match="no record for a Stranger"):
        encode(Stranger("x"), schema.CODE)
    with pytest.raises(ValueError, match="Stranger"):
        decode(encode(Stranger("x")), schema.CODE)


def test_equal_sizes_are_encoded_alike_whether_or_not_they_are_one_object():
    n = Symbol("n")
    assert encode((n.expr, n.expr)) == encode((n.expr,) * 2)
