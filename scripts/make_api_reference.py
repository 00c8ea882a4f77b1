"""Write docs/api.md from the docstrings of the public names, so that it reads as a plain file."""

import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import calsweep

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEAD = """\
# Python API

<!-- Made from the docstrings by `make docs`. Edit those, and not this file. -->

Only these names are public. [Settings](sweeps.md#from-python) has notes on threads and warnings.
"""


def call_of(name: str, function: Callable[..., Any]) -> str:
    """Without the annotations, which the text explains."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for n, p in signature.parameters.items() if n != "self"]
    return f"`{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}`"


def text_of(thing: object) -> str:
    """A section such as `Args:` becomes a list."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(thing) or "")
    text = re.sub(r"^ {4}([*\w]+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^(Args|Raises|Attributes):$", r"**\1**\n", text, flags=re.M)


def blocks() -> Iterator[str]:
    things = {name: getattr(calsweep, name) for name in calsweep.__all__}
    for name, thing in sorted(things.items(), key=lambda item: inspect.isclass(item[1])):
        yield f"## {name}"
        if thing not in (calsweep.InputError, calsweep.Results):  # users make neither
            yield call_of(f"calsweep.{name}", thing)
        yield text_of(thing)
        for member, method in vars(thing).items():
            if inspect.isfunction(method) and not member.startswith("_"):
                yield from (f"### {name}.{member}", call_of(member, method), text_of(method))


def page() -> str:
    return "\n\n".join([HEAD.rstrip(), *blocks()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
