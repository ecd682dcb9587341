"""One module for each provider, with its record. routes.py lists them."""
