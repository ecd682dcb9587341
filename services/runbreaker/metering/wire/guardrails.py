"""The units that a guardrail of Bedrock's used. A reply gives them only if its caller asked for the trace."""

import re
from collections import Counter
from typing import Final

GUARDRAILS: Final = "bedrock/guardrails"
UNIT_CHARACTERS: Final = 1_000
CHARACTERS_A_TOKEN: Final = 4

_units: Final = re.compile(rb'"([a-zA-Z]{1,40}Policy[a-zA-Z]{0,10}Units)":\s*(\d{1,9})').findall


def reported_units(data: bytes) -> dict[str, int]:
    """The sum over every assessment, of the input and of the output."""
    units: Counter[str] = Counter()
    if (start := data.find(b'"invocationMetrics"')) >= 0:
        for name, count in _units(data, start):
            units[name.decode()] += int(count)
    return dict(units)


def guessed_units(input_tokens: int, output_tokens: int) -> dict[str, int]:
    """For the two policies that most guardrails have."""
    units = sum(-(-tokens * CHARACTERS_A_TOKEN // UNIT_CHARACTERS) for tokens in (input_tokens, output_tokens))
    return dict.fromkeys(("topicPolicyUnits", "contentPolicyUnits"), max(1, units))
