"""Render a template as one HTML file that needs no script and no network."""

from pathlib import Path

import jinja2

from ...module_utils.common.names import counted, listed
from ...module_utils.common.units import duration, figure


def render(template: str, **values: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(counted=counted, listed=listed, figure=figure, duration=duration)
    return templates.get_template(template).render(values)
