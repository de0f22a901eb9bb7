"""Reports as self-contained pages."""

from typing import Any

import jinja2


def render_page(name: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("hlo.pages", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(f"{name}.html.jinja").render(values)
