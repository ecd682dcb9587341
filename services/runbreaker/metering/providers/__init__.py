"""Who serves a call: one module for each provider. `routes` lists them."""
