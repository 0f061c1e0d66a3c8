"""The shape of each public docstring. Pytest runs their examples as doctests."""

import dataclasses
import doctest
import enum
import inspect
import re

import pytest

import jaxquant as jq

MODULES = (jq, jq.io, jq.linen, jq.lora, jq.nnx, jq.ops, jq.plots)
EXPORTED = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if callable(getattr(module, name))
} | {"jaxquant.export_litert": jq.export_litert, "jaxquant.export_onnx": jq.export_onnx}


def members(cls):
    """The public methods and properties that we wrote, and not a base class or a decorator."""
    for name, member in vars(cls).items():
        function = inspect.unwrap(getattr(member, "fget", getattr(member, "__func__", member)))
        is_ours = inspect.isfunction(function) and function.__module__ == cls.__module__
        if is_ours and (name == "__call__" or not name.startswith("_")):
            yield name, member if isinstance(member, property) else function


EVERYTHING = EXPORTED | {
    f"{owner}.{name}": member
    for owner, cls in EXPORTED.items()
    if inspect.isclass(cls)
    for name, member in members(cls)
}
CALLABLES = {name: each for name, each in EVERYTHING.items() if callable(each)}
FUNCTIONS = {name: each for name, each in CALLABLES.items() if not inspect.isclass(each)}


def section(documented, *titles):
    """The text under any of these headings."""
    pattern = rf"^(?:{'|'.join(titles)}):\n((?:(?:    .*)?(?:\n|$))+)"
    return "".join(re.findall(pattern, inspect.cleandoc(documented.__doc__ or ""), re.MULTILINE))


def parameters(documented):
    if not inspect.isclass(documented):
        return set(inspect.signature(documented).parameters) - {"self", "cls"}
    if issubclass(documented, enum.Enum):
        return set(documented.__members__)
    if dataclasses.is_dataclass(documented):
        # Linen gives these two to every module.
        added = {"parent", "name"} if documented.__module__ == jq.linen.__name__ else set()
        return {field.name for field in dataclasses.fields(documented)} - added
    if "__init__" in vars(documented):
        return parameters(documented.__init__)
    return set(getattr(documented, "_fields", ()))


@pytest.mark.parametrize("name", EVERYTHING)
def test_the_first_line_is_a_sentence_that_stands_alone(name):
    summary = inspect.cleandoc(EVERYTHING[name].__doc__ or "").split("\n\n")[0]
    assert re.fullmatch(r"[A-Z].*\.", summary)
    assert not re.match(r"(It|Its|This|That|These|Those|The same)\b", summary)


@pytest.mark.parametrize("name", CALLABLES)
def test_each_parameter_is_described_and_no_other(name):
    text = section(CALLABLES[name], "Args", "Attributes")
    described = set(re.findall(r"^    \*{0,2}(\w+): \S", text, re.MULTILINE))
    assert described == parameters(CALLABLES[name])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_result_is_described(name):
    has_result = inspect.signature(FUNCTIONS[name]).return_annotation not in (None, "None")
    assert bool(section(FUNCTIONS[name], "Returns").strip()) == has_result


@pytest.mark.parametrize("name", EXPORTED)
def test_there_is_an_example_that_is_not_skipped(name):
    examples = doctest.DocTestParser().get_examples(EXPORTED[name].__doc__ or "")
    assert any(not each.options.get(doctest.SKIP) for each in examples)
