"""Metering: what a request may cost and what its reply did cost. One pure module for each API, and the prices."""
