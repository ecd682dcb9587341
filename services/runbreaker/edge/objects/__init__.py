"""Files, batches and responses that a provider keeps, and who may reach them."""
