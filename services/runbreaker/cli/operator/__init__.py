"""Commands that need the deployment's own settings or files, and no member's token."""
