"""The pages about runs, and the wording of their receipts."""
