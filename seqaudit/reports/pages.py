"""HTML and Markdown renderers."""

import re
from collections import defaultdict
from collections.abc import Callable
from types import CodeType

from jinja2 import BytecodeCache, ChoiceLoader, Environment, PackageLoader, StrictUndefined
from jinja2.bccache import Bucket
from markupsafe import Markup

from seqaudit.core import formatting
from seqaudit.reports.view import VERDICT_NAMES, PageView

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&$]|(?<=www)\.", re.IGNORECASE)
# GitHub and GitLab expand mentions, references and emoji after parsing, so a backslash does not escape them.
# The pattern excludes the @ in "NDCG@10".
_REFERENCE_SIGILS = re.compile(r"(?:(?<![A-Za-z])@|@(?!\d+[ ,])|[#!:])(?=\S)")


class _MemoryBytecodeCache(BytecodeCache):
    """Each report needs its own Environment for its globals, which would otherwise recompile every template."""

    def __init__(self) -> None:
        self._code: dict[tuple[str, str], CodeType | None] = {}

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.code = self._code.get((bucket.key, bucket.checksum))

    def dump_bytecode(self, bucket: Bucket) -> None:
        self._code[bucket.key, bucket.checksum] = bucket.code


# Keyed by view class and template name, which determine the filters and the escaping that the bytecode depends on.
_BYTECODE_CACHES: defaultdict[tuple[type, str], BytecodeCache] = defaultdict(_MemoryBytecodeCache)


def render_html(view: PageView) -> str:
    return _render_template("report.html", view, formatting.escape_controls)


def render_markdown(view: PageView) -> str:
    return _render_template("report.md", view, escape_markdown)


def escape_markdown(value: str) -> str:
    escaped = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", formatting.escape_controls(value))
    return _REFERENCE_SIGILS.sub(r"\g<0><!-- -->", escaped)


def _render_template(template_name: str, view: PageView, escape: Callable[[str], str]) -> str:
    """Render with `escape` as Jinja's finalizer, so that it applies to every string that the template outputs."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(view.package), PackageLoader("seqaudit.reports")]),
        bytecode_cache=_BYTECODE_CACHES[type(view), template_name],
        autoescape=template_name.endswith(".html"),
        finalize=lambda value: escape(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "score": formatting.format_score,
        "signed": formatting.format_signed,
        "interval": formatting.format_interval,
        "percent": formatting.format_percent,
        "counted": formatting.format_count,
    }
    environment.filters |= {function.__name__: function for function in view.filters}
    environment.filters["grouped"] = "{:,}".format
    environment.globals |= {"report": view.report, "verdict_names": VERDICT_NAMES, **view.names()}
    return environment.get_template(template_name).render()
