"""A model call, from its request to its settlement. Read `serving`, `machine`, `endings`, then `driver`."""
