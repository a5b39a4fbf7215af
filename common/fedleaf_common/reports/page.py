"""The reports of a run, a server and a comparison."""

import base64
from collections.abc import Mapping

from fedleaf_common.reports import charts, server_wording
from fedleaf_common.reports.templates import fill
from fedleaf_common.results import Comparison, Results, ServerResults


def render(results: Results, previews: Mapping[str, bytes] | None = None) -> str:
    """A run's report as one page. `previews` are PNG pictures by caption."""
    pictures = {
        name: f"data:image/png;base64,{base64.b64encode(png).decode()}" for name, png in (previews or {}).items()
    }
    return fill("report.html.jinja", results=results, charts=charts, previews=pictures)


def render_comparison(comparison: Comparison) -> str:
    """The page of `compare`."""
    return fill("comparison.html.jinja", results=comparison, charts=charts)


def render_server(results: ServerResults) -> str:
    """The server's report as one page."""
    return fill("server.html.jinja", results=results, charts=charts, server_wording=server_wording)
