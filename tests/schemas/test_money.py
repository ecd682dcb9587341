import pytest
from hypothesis import given
from hypothesis import strategies as st

from runbreaker.schemas.money import DOLLAR, MAX_LIMIT, TooMuchError, format_usd, parse_usd, price_of


@pytest.mark.parametrize(
    ("text", "nanos"), [("0", 0), ("0.5", DOLLAR // 2), ("007.000001", 7 * DOLLAR + 1000), ("1000000000", MAX_LIMIT)]
)
def test_dollars_are_read_exactly(text, nanos):
    assert parse_usd(text) == nanos


@pytest.mark.parametrize("text", ["", "1e3", "-1", "+1", "NaN", "0,50", "$5", ".5", "5.", "0.0000001", "1\n", "\u0663"])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="digits with at most 6 decimals"):
        parse_usd(text)


@pytest.mark.parametrize("text", ["1000000000.000001", "9" * 100_000])
def test_too_much_is_told_from_malformed(text):
    with pytest.raises(TooMuchError, match="at most 1,000,000,000 dollars"):
        parse_usd(text)


@given(st.integers(0, MAX_LIMIT))
def test_formatting_loses_nothing(nanos):
    assert parse_usd(format_usd(nanos), decimals=9) == nanos


@given(st.text())
def test_any_text_gives_an_amount_or_a_value_error(text):
    try:
        assert 0 <= parse_usd(text) <= MAX_LIMIT
    except ValueError as error:
        assert str(error).startswith("must be")


def test_a_negative_difference_keeps_its_sign():
    assert format_usd(-12_500_000) == "-0.012500"


def test_a_fraction_of_a_nano_dollar_is_rounded_up():
    assert (price_of(0, 1), price_of(1, 1), price_of(1_000_000, 1), price_of(1_000_001, 1)) == (0, 1, 1, 2)
