"""`regcli compare`: the distances between a cloud and its reference, both ways."""
