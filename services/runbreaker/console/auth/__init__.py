"""Who may use the console: tokens, the first Owner, single sign-on and the limit on failed sign-ins."""
