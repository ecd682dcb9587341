"""Bytes on the wire: JSON bodies, forms and the framing of streams."""
