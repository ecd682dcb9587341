"""Four agents write variants of a landing page at once, each on a run of its own with $1 to spend.

One asks for more images than $1 buys. It is stopped before its next image is made and keeps what it has written; the
others finish. With `runbreaker demo` or your own deployment running:

    pip install openai
    export RUNBREAKER_KEY=...  RUNBREAKER_EDGE_URL=http://127.0.0.1:8400
    python examples/landing_pages.py
"""

import argparse
import asyncio
import html
import secrets
import sys
from dataclasses import dataclass, field
from pathlib import Path

from openai import AsyncOpenAI, OpenAIError

from runbreaker.client import AsyncRun, Refusal, RunbreakerError

VARIANTS = {
    "minimal": "Keep it spare, with 2 images.",
    "product": "Show what it does, with 4 images.",
    "story": "Follow one rider's day, with 6 images.",
    "gallery": "Make it a gallery of 30 images.",
}
INSTRUCTIONS = (
    "Write a landing page for a folding bicycle, in plain text, one section in each turn. "
    "Illustrate each section by calling generate_image. End with a call to action and no tool call."
)
IMAGE_TOOL = {
    "type": "function",
    "function": {
        "name": "generate_image",
        "description": "Draw an image and add it to the page.",
        "parameters": {"type": "object", "properties": {"prompt": {"type": "string"}}, "required": ["prompt"]},
    },
}
IMAGE_PRICE = "0.08"
MAX_TOOL_TURNS = 30


@dataclass
class Page:
    name: str
    run: AsyncRun
    parts: list[str] = field(default_factory=list)
    images: int = 0
    outcome: str = "finished"


async def generate_image(arguments: str) -> str:
    """Put your paid image API here. This one draws a grey box for nothing, though its price is booked all the same."""
    return f'<figure style="background:#8883;padding:3em">{html.escape(arguments)}</figure>'


async def write(page: Page, openai: AsyncOpenAI, model: str) -> None:
    messages = [{"role": "user", "content": f"{INSTRUCTIONS} {VARIANTS[page.name]}"}]
    for turn in range(MAX_TOOL_TURNS + 1):
        reply = await openai.chat.completions.create(
            model=model,
            messages=messages,
            tools=[IMAGE_TOOL],
            tool_choice="auto" if turn < MAX_TOOL_TURNS else "none",
            max_completion_tokens=4000,
            extra_headers=page.run.headers,
        )
        message = reply.choices[0].message
        # Keep the text before asking for anything more: a reply that crossed the line is paid for and arrives whole.
        if message.content:
            page.parts.append(f"<p>{html.escape(message.content)}</p>")
        if not message.tool_calls or turn == MAX_TOOL_TURNS:
            return
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            async with page.run.hold(IMAGE_PRICE, "image"):  # raises before the tool runs, if the run is at its line
                page.parts.append(await generate_image(call.function.arguments))
            page.images += 1
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "The image is on the page."})


async def build(page: Page, openai: AsyncOpenAI, model: str, folder: Path) -> None:
    try:
        async with page.run:
            await write(page, openai, model)
    except Refusal as refusal:
        page.outcome = f"partial: {refusal}"
    except OpenAIError as error:
        page.outcome = f"failed: {error}"
    finally:
        head = f'<!doctype html><meta charset="utf-8"><title>{page.name}</title>'
        (folder / f"{page.name}.html").write_text("\n".join([head, *page.parts]), encoding="utf-8")


async def main(model: str, budget: str, folder: Path) -> int:
    batch = secrets.token_hex(3)
    pages = [Page(name, AsyncRun(f"page-{name}-{batch}", budget=budget, tags={"variant": name})) for name in VARIANTS]
    for page in pages:  # a wrong key or address shows here, before any page is written over
        await page.run.check()
    folder.mkdir(parents=True, exist_ok=True)
    async with AsyncOpenAI(base_url=f"{pages[0].run.url}/v1", api_key=pages[0].run.key) as openai:
        await asyncio.gather(*(build(page, openai, model, folder) for page in pages))
    for page in pages:
        status = await page.run.status()
        print(f"{page.run.id:20} ${status.spent:.4f} of ${status.budget:.2f} {page.images:3} images  {page.outcome}")
    print(f"The pages are in {folder}")
    return any(page.outcome.startswith("failed") for page in pages)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="gpt-5-mini", help="default: %(default)s")
    parser.add_argument("--budget", default="1.00", help="dollars for each variant (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("pages"), help="where to write them (default: %(default)s)")
    options = parser.parse_args()
    try:
        sys.exit(asyncio.run(main(options.model, options.budget, options.out)))
    except (RunbreakerError, ValueError) as error:
        sys.exit(f"Error: {error}")
