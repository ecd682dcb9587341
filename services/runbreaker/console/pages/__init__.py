"""The console's pages: rendered on the server, with forms that call the same actions as the API."""
