"""The site. Its source folder is the repository's root, so a link works here as it does there."""

from oodbench import __version__

project = "oodbench"
release = __version__

extensions = ["myst_parser", "sphinx_external_toc"]
external_toc_path = "docs/contents.yml"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "build", "runs"]
myst_heading_anchors = 3
nitpicky = True
smartquotes = False  # it would turn the two hyphens of an option into a dash

html_theme = "furo"
html_title = f"oodbench {release}"
html_show_copyright = False
html_copy_source = False
highlight_language = "text"
