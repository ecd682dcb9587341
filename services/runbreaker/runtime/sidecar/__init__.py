"""What the full distribution adds to the sidecar of `runbreaker exec`: decryption, a private edge and its account."""
