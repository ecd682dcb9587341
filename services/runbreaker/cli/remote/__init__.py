"""Commands that work through the console's API, with a member's token."""
