"""Meters read a reply's bytes as they pass, and find its usage."""
