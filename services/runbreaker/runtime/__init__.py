"""Wires the roles into processes: their settings, logs, signals and supervision."""
