"""Render a result as a self-contained HTML page, which needs no other file and no network.

Each page is a template in templates/ that extends base.html, which lists the available blocks and classes.
"""

import jinja2
from markupsafe import Markup

from qrun.report.console import escape_text


def render_html(template: str, **context: object) -> str:
    """Render `template` with `context`, escaping HTML and control characters in every value."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qrun.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else escape_text(value),
    )
    return environment.get_template(template).render(context)
