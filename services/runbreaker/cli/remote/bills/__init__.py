"""The parts of `runbreaker reconcile`: reading a provider's reports, and comparing them with the receipts."""
