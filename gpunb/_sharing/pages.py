"""One notebook as one page, which fetches nothing and runs no script."""

from __future__ import annotations

import functools
import html
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from bs4 import BeautifulSoup
from jinja2 import pass_context
from latex2mathml.converter import convert
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from pygments.formatters import HtmlFormatter

from gpunb._display.privacy import anonymous

MARK = '<meta name="generator" content="gpunb">'
POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
SHOWN = ["text/html", "text/markdown", "image/svg+xml", "image/png", "image/jpeg", "text/plain"]


def document(title: str, body: str) -> str:
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">{MARK}\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,"><title>{html.escape(title)}</title>\n'
        f"<style>{_style()}</style></head>\n<body>{body}</body></html>\n"
    )


@functools.cache
def _style() -> str:
    light, dark = (
        "\n".join(HtmlFormatter(style=style).get_token_style_defs(".highlight"))
        for style in ("default", "github-dark")
    )
    own = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    schemes = "@media (prefers-color-scheme:"
    return f"{own}{schemes} light) {{{light}}}\n{schemes} dark) {{{dark}}}"


def content(notebook: Any, path: Path, pages: Mapping[Path, str]) -> Any:
    """The notebook's cells as a soup. `pages` has the site's notebooks, for links to them."""
    for cell in notebook.cells:
        if cell.cell_type == "raw":
            cell.source = f"<pre>{html.escape(anonymous(cell.source))}</pre>"
        if cell.cell_type == "code":
            cell.source = anonymous(cell.source)
            if cell.source.startswith("%%gpu_"):
                cell.metadata["magics_language"] = "python"
            for output in cell.outputs:
                _prefer_still(output.get("data", {}))
    exporter = _Exporter(
        template_name="basic",
        embed_images=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=False,
        anchor_link_text="#",
        config={"NbConvertBase": {"display_data_priority": SHOWN}},
        log=logging.Logger(__name__, logging.CRITICAL),
    )
    body = exporter.from_notebook_node(notebook, {"metadata": {"path": str(path.parent)}})[0]
    soup = BeautifulSoup(body, "html.parser")
    _keep_offline(soup)
    for link in soup.select("a[href]"):
        if link["href"].lower().startswith(("http:", "https:", "mailto:", "#")):
            continue
        target, mark, fragment = link["href"].partition("#")
        if page := pages.get((path.parent / unquote(target)).resolve()):
            link["href"] = quote(page) + mark + fragment
        else:  # its target is not in the site
            link.unwrap()
    return soup


def _prefer_still(data: dict[str, Any]) -> None:
    if "<script" in data.get("text/html", "") and any(key.startswith("image/") for key in data):
        del data["text/html"]
    if "text/latex" in data and not {"text/html", "text/markdown"} & set(data):
        data["text/markdown"] = data["text/latex"]
    if data and not set(data) & set(SHOWN):
        data["text/plain"] = "[This output needs a running notebook.]"


def _keep_offline(soup: Any) -> None:
    for tag in soup.select("script, link, meta, base"):
        tag.decompose()
    for tag in soup.select("img, iframe, video, audio, object, embed"):
        inner = tag.find("source") or tag
        source = inner.get("src") or tag.get("data") or ""
        if tag.name not in ("img", "video", "audio") or not source.startswith("data:"):
            link = soup.new_tag("a", href=source)
            link.string = f"[{tag.get('alt') or tag.name}: not included in this page]"
            tag.replace_with(link)
    for tag in soup.find_all(True):
        tag.attrs = {k: v for k, v in tag.attrs.items() if not k.startswith(("on", "srcset"))}


def _mathml(tex: str, display: str) -> str:
    tex = re.sub(r"\\(begin|end)\{(aligned|eqnarray\*?)\}", r"\\\1{align*}", tex)
    tex = re.sub(r"\\(begin|end)\{equation\*?\}", "", tex)
    try:
        return convert(tex, display=display)
    except Exception:  # it has a class of its own for each mistake
        return f"<code>{html.escape(tex)}</code>"


class _Renderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        return _mathml(body, "inline")

    def block_math(self, body: str) -> str:
        return _mathml(body, "block")

    def latex_environment(self, name: str, body: str) -> str:
        return _mathml(rf"\begin{{{name}}}{body}\end{{{name}}}", "block")

    def _html_embed_images(self, fragment: str) -> str:
        """Given a whole fragment, nbconvert would close its open tags, such as `<details>`."""
        embed = super()._html_embed_images
        return re.sub(r"<img\b[^>]*>", lambda tag: str(embed(tag[0])), fragment)

    def _src_to_base64(self, src: str) -> str | None:
        """nbconvert would embed any file that a picture's address names."""
        is_picture = Path(src).suffix.lower() in (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
        found = super()._src_to_base64(src) if is_picture else None
        return None if found is None else str(found)


class _Exporter(HTMLExporter):
    @pass_context
    def markdown2html(self, context: Any, source: str) -> str:
        renderer = _Renderer(
            escape=False,
            attachments=context.get("cell", {}).get("attachments", {}),
            embed_images=True,
            path=context["resources"]["metadata"]["path"],
            anchor_link_text="#",
        )
        return anonymous(MarkdownWithMath(renderer=renderer).render(source))
