"""A document as one self-contained HTML page."""

from typing import Any

import jinja2
from markupsafe import Markup

from prefdata.documents.blocks import Document
from prefdata.support.terminal import printable
from prefdata.support.version import __version__


def as_page(document: Document) -> str:
    return render_page("documents/page.jinja", document=document)


def render_page(template: str, **context: Any) -> str:
    """Every value is escaped, except the `Markup` that `charts` returns."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prefdata", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(version=__version__, **context) + "\n"


def _as_text(value: object) -> object:
    # Escaping leaves direction overrides alone, and those could reorder the page's own words.
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
