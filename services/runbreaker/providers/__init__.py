"""What each provider API's requests may cost and what its replies did cost."""
