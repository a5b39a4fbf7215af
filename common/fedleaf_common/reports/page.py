"""Filling the reports' templates. Everything that a user named is escaped."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedleaf_common.reports import charts, server_wording, wording
from fedleaf_common.results import Results, ServerResults


def render(results: Results) -> str:
    return _fill("report.html.jinja", results)


def render_server(results: ServerResults) -> str:
    return _fill("server.html.jinja", results)


def _fill(template: str, results: Results | ServerResults) -> str:
    environment = Environment(
        loader=PackageLoader("fedleaf_common.reports", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=wording.percent, points=wording.points)
    environment.globals.update(charts=charts, wording=wording, server_wording=server_wording)
    return environment.get_template(template).render(results=results)
