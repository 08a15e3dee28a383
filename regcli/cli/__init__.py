"""The command line: one file per command, with its flags, one call to its job, and printing.

`regcli --help` imports every command, so a command imports its job inside its function.
"""
