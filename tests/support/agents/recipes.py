"""The recipes as docs/recipes.md prints them."""

import re
from pathlib import Path


def recipes(part):
    """By title, the language and the text of each recipe's first block of code."""
    page = (Path(__file__).parents[3] / "docs/recipes.md").read_text()
    text = page.partition(f"\n## {part}\n")[2].partition("\n## ")[0]
    found = re.findall(r"^### ([^\n]+)\n.*?^```(\w+)\n(.*?)^```", text, re.M | re.S)
    return {title: (language, code) for title, language, code in found}
