"""The formats in which data leaves the console: CSV, FOCUS and CloudEvents."""
