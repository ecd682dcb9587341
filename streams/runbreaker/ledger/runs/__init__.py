"""Runs: opening, budgets, raises, loops and closing."""
