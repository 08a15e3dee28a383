"""`regcli batch`: a list of pairs in, one report per pair out."""
