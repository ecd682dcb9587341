"""Calls: admission, holds, waiting and settlement."""
