"""The provider's side of HTTP: addresses, credentials and connections."""
