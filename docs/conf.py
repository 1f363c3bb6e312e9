"""Sphinx's settings for `make docs`.

The source folder is the whole checkout, so that a relative link means the same here as on a Git
host. The order of the pages is that of the tables in index.md.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import probjax

project = html_title = "probjax"
release = probjax.__version__
extensions = ["myst_nb", "scripts.api_reference", "scripts.manual"]

root_doc = "docs/index"
include_patterns = [
    "CHANGELOG.md",
    "docs/**.md",
    "docs/api/*.rst",
    "notebooks/*.ipynb",
    "examples/*.py",
    "benchmarks/*.py",
]
exclude_patterns = [".*", "build"]
source_suffix = {
    ".md": "myst-nb",
    ".ipynb": "myst-nb",
    ".py": "myst-nb",
    ".rst": "restructuredtext",
}

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
nb_execution_mode = "off"
nb_merge_streams = True

maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_math_renderer = "mathml"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_extra_path = ["_root"]
html_copy_source = html_show_copyright = html_domain_indices = False
