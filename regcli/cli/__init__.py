"""One file per command: parse, call, print. Heavy imports happen inside the command, so that `--help` is quick."""
