"""A provider lists a model under its plain name and under dated ones."""

from typing import Final

DATE_SUFFIX: Final = r"[-@]20\d\d-?\d\d-?\d\d$"  # read by Python and by ClickHouse
