"""The command line: one file per command, with its flags, one call to its job, and printing.

A command imports its job inside its function, so that its `--help` and Tab need no NumPy. A new
command also gets a row in `main.SECTIONS`.
"""
