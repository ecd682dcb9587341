"""The command's variables: the edge's address and the run's token where SDKs look for them, and no other key."""

from collections.abc import Collection, Mapping
from typing import Final
from urllib.parse import urlsplit

# In the order in which the private edge takes them for its own.
KEY_VARIABLES: Final = {
    "openai": ("OPENAI_API_KEY", "CODEX_API_KEY"),
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "gemini": ("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"),
}
URL_VARIABLES: Final = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "GEMINI_BASE_URL"),
}
LOOPBACK: Final = ("127.0.0.1", "localhost", "::1")

# The SDKs warn if one of the first two is set beside the usual key, and Codex would send the last to OpenAI itself.
_LEFT_UNSET: Final = {"ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "CODEX_API_KEY"}
_OTHER_PROVIDERS: Final = (
    "AI_GATEWAY ANTHROPIC_AWS ANTHROPIC_FOUNDRY AZURE AZURE_AI AZURE_OPENAI CEREBRAS CO COHERE DASHSCOPE DEEPINFRA "
    "DEEPSEEK FIREWORKS GOOGLE_VERTEX GROQ MISTRAL MOONSHOT OPENROUTER PERPLEXITY PERPLEXITYAI SAMBANOVA TOGETHER "
    "TOGETHER_AI TOGETHERAI XAI"
)
_PROVIDER_KEYS: Final = {
    *(name for names in KEY_VARIABLES.values() for name in names),
    *(f"{provider}_API_KEY" for provider in _OTHER_PROVIDERS.split()),
    "ANTHROPIC_ADMIN_API_KEY",
    "ANTHROPIC_ADMIN_KEY",
    "ANTHROPIC_IDENTITY_TOKEN",
    "AWS_BEARER_TOKEN_BEDROCK",
    "AZURE_OPENAI_AD_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CODEX_ACCESS_TOKEN",
    "OPENAI_ADMIN_KEY",
}
_OWN: Final = "RUNBREAKER_"
_SHORTEST_KEY: Final = 12  # below that it is a placeholder such as "ollama", which may well be in PATH too


def address(url: str, provider: str) -> str:
    """The base URL in the form that this provider's SDKs take."""
    return f"{url}/v1" if provider == "openai" else url


def pointing_at(url: str, token: str, run_id: str, given: Mapping[str, str]) -> dict[str, str]:
    """The variables that `exec` sets. A given address stays if it is that of one of the edge's named upstreams."""
    variables = {"RUNBREAKER_EDGE_URL": url, "RUNBREAKER_KEY": token, "RUNBREAKER_RUN_ID": run_id}
    for provider, names in URL_VARIABLES.items():
        own = given.get(names[0], "")
        variables |= dict.fromkeys(names, own if own.startswith(f"{url}/upstreams/") else address(url, provider))
        variables |= {name: token for name in KEY_VARIABLES[provider] if name not in _LEFT_UNSET}
    # Without this, Gemini CLI would use a saved Google sign-in, which goes round the edge.
    return variables | {"GEMINI_CLI_AUTH_OVERRIDE": "gemini-api-key"}


def without_keys(variables: Mapping[str, str], more: Collection[str]) -> dict[str, str]:
    """Drops providers' keys, copies of them under other names, and runbreaker's settings, which may hold secrets."""
    named = {name for name in variables if name in _PROVIDER_KEYS or name in more or name.startswith(_OWN)}
    keys = [variables[name].strip() for name in named if name in _PROVIDER_KEYS or name.endswith(("_KEY", "_TOKEN"))]
    keys = [key for key in keys if len(key) >= _SHORTEST_KEY]
    return {
        name: value for name, value in variables.items() if name not in named and not any(key in value for key in keys)
    }


def past_proxy(url: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Adds an edge on loopback to NO_PROXY, since the user's proxy cannot reach it."""
    host = urlsplit(url).hostname
    if host not in LOOPBACK or not any(
        name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in variables
    ):
        return {}
    hosts = variables.get("no_proxy") or variables.get("NO_PROXY")
    if hosts == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{hosts},{host}" if hosts else host)
