"""The figures as Markdown tables, and as a chart."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

import click

_STYLE = """text { font: 13px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 }
rect { fill: #afb8c1 } .ours { fill: #0b6bcb } .page { fill: #fff }"""


def table(title: str, heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [heads, ["---"] * len(heads), *rows]
    click.echo(f"\n{title}\n\n" + "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines))


def chart(panels: Mapping[str, tuple[Mapping[str, float], str]]) -> str:
    """Bar charts side by side. Each panel has a title, its values by gateway and their format."""
    names = list(next(iter(panels.values()))[0])
    width, height = 170 + 340 * len(panels), 52 + 28 * len(names)
    parts = [f'<rect class="page" width="{width}" height="{height}" rx="6"/>']
    parts += [f'<text x="12" y="{57 + 28 * row}">{escape(name)}</text>' for row, name in enumerate(names)]
    for column, (title, (values, form)) in enumerate(panels.items()):
        left = 170 + 340 * column
        parts.append(f'<text class="title" x="{left}" y="26">{escape(title)}</text>')
        for row, name in enumerate(names):
            length, top = 265 * values[name] / max(values.values()), 43 + 28 * row
            kind = ' class="ours"' if name.startswith("runbreaker") else ""
            parts.append(f'<rect{kind} x="{left}" y="{top}" width="{length:.1f}" height="18"/>')
            parts.append(f'<text x="{left + length + 6:.1f}" y="{top + 14}">{values[name]:{form}}</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
    return "\n".join([head, f"<style>{_STYLE}</style>", *parts, "</svg>\n"])
