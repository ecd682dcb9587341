"""Writes metering/pricing/models.json from LiteLLM's list of models, which its wheel carries.

pip download --no-deps litellm && python -m infra.make_model_table litellm-*.whl
"""

import json
import re
import sys
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from zipfile import ZipFile

from runbreaker.metering.pricing.model_table import PATH, plain_name

LIST = "litellm/model_prices_and_context_window_backup.json"
# Makers and the large clouds. Resellers' entries are often wrong, and a wrong one would loosen a ceiling for everyone.
MAKERS = ("openai", "text-completion-openai", "anthropic", "gemini", "xai", "mistral", "deepseek", "cohere", "zai")
HOSTS = ("azure", "bedrock", "vertex_ai", "groq", "cerebras", "moonshot", "minimax", "perplexity", "together_ai")
MODES = ("chat", "completion", "responses", "embedding", "image_generation", "realtime")
SMALL_WINDOW = 32_768  # early models could fill their whole window with output, whatever the list says
UNITS = {
    "input_cost_per_token": "input",
    "output_cost_per_token": "output",
    "cache_read_input_token_cost": "cache_read",
    "cache_creation_input_token_cost": "cache_write",
    "cache_creation_input_token_cost_above_1hr": "cache_write_long",
    "input_cost_per_audio_token": "input_audio",
    "output_cost_per_audio_token": "output_audio",
}
# A model that is also billed in one of these cannot be priced by its tokens.
OTHER_UNITS = re.compile(r"cost_per_(?:image|second|query|video|audio_per)")
BEDROCK_ID = re.compile(r"(?:bedrock/(?:([a-z]{2}-[a-z-]+-\d)/)?)?([a-z][\w-]*\.[\w.:-]+)").fullmatch


def nanos(dollars_each):
    """For a million."""
    return int(Decimal(str(dollars_each)) * 10**15)


def rates(model):
    """Each unit's steps: a rate, and those that replace it above so many input tokens."""
    found = {}
    for field, unit in UNITS.items():
        if model.get(field) is not None:
            steps = [re.fullmatch(field + r"_above_(\d+)k_tokens", name) for name in model]
            found[unit] = [
                [0, nanos(model[field])],
                *sorted([int(m[1]) * 1000, nanos(model[m[0]])] for m in steps if m),
            ]
    return found


def tiers(model):
    """Each tier's rates, in thousandths of the standard ones."""
    found = {}
    for tier in ("flex", "priority", "ultrafast"):
        for field, unit in UNITS.items():
            if model.get(field) and model.get(f"{field}_{tier}"):
                found.setdefault(tier, {})[unit] = round(1000 * model[f"{field}_{tier}"] / model[field])
    return {tier: units for tier, units in found.items() if "input" in units}


def bedrock(models):
    """By id, its tiers and its rates in each group of regions. The region "" stands for the id's own entry."""
    found = {}
    for name, model in models.items():
        listed = model.get("litellm_provider") in ("bedrock", "bedrock_converse") and BEDROCK_ID(name)
        if listed and model.get("input_cost_per_token") and not any(map(OTHER_UNITS.search, model)):
            entry = found.setdefault(listed[2].lower(), {"regions": [], "tiers": {}})
            group = next((group for group in entry["regions"] if group[1] == rates(model)), None)
            if group is None:
                entry["regions"].append(group := [[], rates(model)])
            group[0] = sorted({*group[0], listed[1] or ""})
            entry["tiers"] |= tiers(model)
    return found


def google(models):
    """By plain name, its tiers and what a regional endpoint of Vertex costs, in thousandths of the global one."""
    found = {}
    for name, model in models.items():
        provider = model.get("litellm_provider", "")
        if provider.startswith(("vertex_ai", "gemini")) and re.match(r"gemini|claude", plain_name(name)):
            entry = found.setdefault(plain_name(name), {"tiers": {}})
            entry["tiers"] = entry["tiers"] | tiers(model) if provider != "gemini" else tiers(model) | entry["tiers"]
            if provider != "gemini":
                uplift = round(1000 * model.get("regional_endpoint_uplift_multiplier", 1))
                entry["regional"] = max(uplift, entry.get("regional", 0))
    return found


def services(models):
    """What the clouds charge beside a model."""
    guardrails = models["bedrock/guardrails"]["guardrail_cost_per_unit"]
    return {
        "bedrock/guardrails": {unit: nanos(price) for unit, price in guardrails.items()},
        "azure/model-router": {"routed_token": nanos(models["azure_ai/model-router"]["input_cost_per_token"])},
    }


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
        "bedrock": bedrock(models),
        "google": google(models),
        "services": services(models),
    }
    PATH.write_text(as_text(table))


if __name__ == "__main__":
    main(*sys.argv[1:])
