"""Writes metering/pricing/models.json from LiteLLM's list of models, which its wheel carries.

pip download --no-deps litellm && python -m infra.make_model_table litellm-*.whl
"""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path
from zipfile import ZipFile

from runbreaker.metering.pricing.model_table import PATH, plain_name

LIST = "litellm/model_prices_and_context_window_backup.json"
# Makers and the large clouds. Resellers' entries are often wrong, and a wrong one would loosen a ceiling for everyone.
MAKERS = ("openai", "text-completion-openai", "anthropic", "gemini", "xai", "mistral", "deepseek", "cohere", "zai")
HOSTS = ("azure", "bedrock", "vertex_ai", "groq", "cerebras", "moonshot", "minimax", "perplexity", "together_ai")
MODES = ("chat", "completion", "responses", "embedding", "image_generation", "realtime")
SMALL_WINDOW = 32_768  # early models could fill their whole window with output, whatever the list says


def sizes(models):
    """Each name's largest input and output. Where entries share a name, the largest of each counts."""
    found = {}
    for name, model in models.items():
        provider = model.get("litellm_provider", "")
        if model.get("mode") in MODES and provider.startswith(MAKERS + HOSTS) and "orchestrator" not in provider:
            size = model.get("max_input_tokens") or 0, model.get("max_output_tokens") or 0
            if size[1] and size[0] <= SMALL_WINDOW:
                size = size[0], max(size)
            if size[0] and (size[1] or model["mode"] == "embedding"):
                found[plain_name(name)] = [*map(max, found.get(plain_name(name), size), map(int, size))]
    return found


def as_text(table):
    """One entry a line, so that an update is easy to review."""

    def section(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        entries = (f"{json.dumps(name)}:{json.dumps(value[name], separators=(',', ':'))}" for name in sorted(value))
        return "{\n" + ",\n".join(entries) + "\n}"

    return "{\n" + ",\n".join(f'"{name}": {section(value)}' for name, value in table.items()) + "\n}\n"


def main(wheel):
    models = json.loads(ZipFile(wheel).read(LIST))
    table = {
        "source": f"LiteLLM {Path(wheel).name.split('-')[1]}",
        "credit": "Figures from LiteLLM's model_prices_and_context_window.json: MIT licence, copyright Berri AI.",
        "made": f"{datetime.now(UTC):%Y-%m-%d} by infra/make_model_table.py",
        "sizes": sizes(models),
    }
    PATH.write_text(as_text(table))


if __name__ == "__main__":
    main(*sys.argv[1:])
