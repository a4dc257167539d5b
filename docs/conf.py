"""The manual as a site: `make docs`. Its root is the repository's, so the pages' links work in both."""

import re
from typing import Any

from nonvacuous import __version__

project, release = "nonvacuous", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "docs/*",
    "results/**.md",
    "nonvacuous/datasets/mnist_files/README.md",
]

myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_ivar = True

html_theme, html_title = "furo", "nonvacuous"
html_show_copyright = False


def _without_flax_fields(*event: Any) -> tuple[str | None, str | None]:
    *_, signature, returns = event
    return signature and re.sub(r", parent.*\)$", ")", signature), returns


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", _without_flax_fields)
