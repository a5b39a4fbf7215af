"""The reports of a run, a server and a comparison."""

import base64
from collections.abc import Mapping

from fedleaf_common.reports import diseases, grids, new_places, plots, server_wording, verdicts
from fedleaf_common.reports.templates import fill
from fedleaf_common.results import Comparison, Results, ServerResults


def render(results: Results, previews: Mapping[str, bytes] | None = None) -> str:
    """A run's report as one page. `previews` are PNG pictures by caption."""
    pictures = {
        name: f"data:image/png;base64,{base64.b64encode(png).decode()}" for name, png in (previews or {}).items()
    }
    helpers = {"diseases": diseases, "grids": grids, "new_places": new_places, "plots": plots, "verdicts": verdicts}
    return fill("report.html.jinja", results=results, previews=pictures, **helpers)


def render_comparison(comparison: Comparison) -> str:
    """The page of `compare`."""
    from fedleaf_common.reports import charts  # matplotlib, which a run's report does without.

    return fill("comparison.html.jinja", results=comparison, charts=charts)


def render_server(results: ServerResults) -> str:
    """The server's report as one page."""
    from fedleaf_common.reports import charts

    return fill("server.html.jinja", results=results, charts=charts, server_wording=server_wording)
