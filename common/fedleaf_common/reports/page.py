"""Filling the report's template. Everything that a user named is escaped."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedleaf_common.reports import charts, wording
from fedleaf_common.results import Results


def render(results: Results) -> str:
    environment = Environment(
        loader=PackageLoader("fedleaf_common.reports", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=wording.percent, points=wording.points)
    return environment.get_template("report.html.jinja").render(results=results, charts=charts, wording=wording)
