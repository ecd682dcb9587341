"""The parts of `runbreaker demo` that are made up: a provider, and agents that call it."""
