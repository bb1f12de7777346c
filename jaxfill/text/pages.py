"""Self-contained HTML pages. All text is escaped, only our own script may run, and nothing can be fetched."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jinja2

import jaxfill
from jaxfill.text.display import visible


def render(template: str, scripts: Sequence[str], **values: Any) -> str:
    """`template` extends `text/templates/page.html`. It and `scripts` are paths within the package."""
    environment = _environment()
    script = "\n".join(
        environment.get_template(name).render() for name in ("text/templates/page.js", *scripts)
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(
        script=script, script_digest=digest, version=jaxfill.__version__, **values
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxfill", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
