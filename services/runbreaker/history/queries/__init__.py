"""The history's queries. Money is in nano-dollars and time in Unix milliseconds."""
