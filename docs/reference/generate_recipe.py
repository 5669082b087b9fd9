"""Writes the table of keys in recipe.md from the settings' fields, defaults and docstrings."""

import ast
import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import get_type_hints

import yaml

from plait.recipe import LayoutSettings, Recipe

PAGE = Path(__file__).with_name("recipe.md")
HEADER = "| key | default | meaning |\n|---|---|---|\n"


def docstrings(settings):
    (definition,) = ast.parse(inspect.getsource(settings)).body
    return {
        first.target.id: " ".join(second.value.value.split())
        for first, second in pairwise(definition.body)
        if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr)
    }


def keys(settings=Recipe, prefix=""):
    """Each one's dotted name, class and field. A layout's keys have a page of their own."""
    for each in fields(settings):
        kind = get_type_hints(settings)[each.name]
        if is_dataclass(kind) and kind is not LayoutSettings:
            yield from keys(kind, f"{prefix}{each.name}.")
        else:
            yield prefix + each.name, settings, each


def default(field):
    if field.default is MISSING:
        return "required" if field.default_factory is MISSING else "`{}`"
    spelled = yaml.safe_dump([field.default], default_flow_style=True).strip()[1:-1]
    return f"`{spelled.replace('.0e-0', 'e-')}`"


def linked(text):
    """A docstring names a page by its file alone, whichever folder of the docs has it."""

    def located(link):
        (file,) = PAGE.parents[1].rglob(link[1])
        return link[0] if file.parent == PAGE.parent else f"](../{file.parent.name}/{file.name}"

    return re.sub(r"\]\(([\w-]+\.md)", located, text)


def page():
    rows = (
        f"| `{key}` | {default(each)} | {linked(docstrings(owner)[each.name])} |\n"
        for key, owner, each in keys()
    )
    table = re.compile(rf"{re.escape(HEADER)}(\|.*\n)+")
    return table.sub(lambda _: HEADER + "".join(rows), PAGE.read_text("utf-8"), count=1)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
