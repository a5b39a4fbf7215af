"""Filling the reports' templates. Everything that a user named is escaped."""

import base64
from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedleaf_common.files import Record
from fedleaf_common.reports import charts, server_wording, wording
from fedleaf_common.results import Comparison, Results, ServerResults


def render(results: Results, previews: Mapping[str, bytes] | None = None) -> str:
    """`previews` are PNG pictures by caption."""
    pictures = {
        name: f"data:image/png;base64,{base64.b64encode(png).decode()}" for name, png in (previews or {}).items()
    }
    return _fill("report.html.jinja", results, previews=pictures)


def render_comparison(comparison: Comparison) -> str:
    return _fill("comparison.html.jinja", comparison)


def render_server(results: ServerResults) -> str:
    return _fill("server.html.jinja", results)


def _fill(template: str, results: Record, **extras: object) -> str:
    environment = Environment(
        loader=PackageLoader("fedleaf_common.reports", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=wording.percent, points=wording.points)
    environment.globals.update(charts=charts, wording=wording, server_wording=server_wording)
    return environment.get_template(template).render(results=results, **extras)
