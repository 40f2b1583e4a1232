"""Fills a template and writes it. Users' text is escaped, and a page can reach no network."""

import math
import os
import re

from fp8debug.display import Card, Parts, Table
from fp8debug.files import stored
from fp8debug.messages import printable
from fp8debug.pages.pictures import Bars, Picture


def write_page(
    path: str | os.PathLike[str],
    title: str,
    verdict: str,
    parts: Parts = (),
    picture: Picture | None = None,
    *,
    is_sound: bool | None = None,
) -> None:
    """Writes a result as one HTML page without scripts: the verdict, the picture, then the parts.

    Args:
        path: The file to write, or its URL. An existing one is replaced.
        title: What made the result, such as "plan".
        verdict: The answer, in a sentence or two.
        parts: Lines of text, `Table`s, and `Card`s such as `Findings._cards()` gives. An empty
            line starts a new group. Text in backticks shows as code.
        picture: The one picture that explains the result.
        is_sound: Colours the verdict as good or as bad. None is neither.
    """
    groups: list[Card | list[str | Table]] = []
    for part in parts:
        if isinstance(part, Card):
            groups.append(part)
        elif not part:
            groups.append([])
        elif groups and isinstance(groups[-1], list):
            groups[-1].append(part)
        else:
            groups.append([part])
    values = {"title": title, "verdict": verdict, "is_sound": is_sound, "picture": picture}
    write_template(path, __package__ or "", "result.html", **values, groups=filter(None, groups))


def write_template(path: str | os.PathLike[str], package: str, name: str, **values: object) -> None:
    """The template lies in the package's folder `templates`, and may extend `page.html`."""
    import jinja2

    path = stored.locate_page(path)
    loaders = [jinja2.PackageLoader(each) for each in (package, __package__ or "")]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    templates.filters |= {"code_spans": _code_spans, "printable": printable}
    templates.tests |= {
        "finite": math.isfinite,
        "card": lambda part: isinstance(part, Card),
        "bars": lambda picture: isinstance(picture, Bars),
    }
    page = templates.get_template(name).render(**values)
    stored.write(path, page.encode(errors="backslashreplace"))


def _code_spans(text: str) -> list[str]:
    """Prose and code by turns. As in Markdown, code that holds a backtick has a longer fence."""
    parts = re.split(r"(`+)(.+?)(?<!`)\1(?!`)", text)
    return [part for i, part in enumerate(parts) if i % 3 != 1]
