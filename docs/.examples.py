"""Puts the examples and the changelog into the site, so that links to them work there as in the repository."""

import re
from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    for path in Path("examples").glob("*.py"):
        content = f"# {path.name}\n\n```python\n{path.read_text()}```\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=content))
    files.append(File.generated(config, "changelog.md", content=Path("CHANGELOG.md").read_text()))
    return files


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("](../CHANGELOG.md", "](changelog.md").replace("](docs/", "](")
    return re.sub(r"\]\(\.\./(examples/\w+)\.py\)", r"](\1.md)", markdown)
