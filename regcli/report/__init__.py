"""A result as users see it: on the terminal, as JSON and in files."""
