"""Filling a page's template. Everything that a user named is escaped."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedleaf_common.display import visible
from fedleaf_common.reports import wording


def fill(template: str, **values: object) -> str:
    """A page from its template, with every value escaped."""
    environment = Environment(
        loader=PackageLoader("fedleaf_common.reports", ""),
        autoescape=True,
        finalize=lambda value: visible(value) if type(value) is str else value,  # Markup was filled in already.
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=wording.percent, points=wording.points)
    environment.globals.update(wording=wording)
    return environment.get_template(template).render(**values)
