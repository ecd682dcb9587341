"""Changes of configuration. Each is receipted with who made it, and rewrites its rows in the directory.

Entries are replaced, never changed in place: those already handed to the directory must stay as they were.
"""
