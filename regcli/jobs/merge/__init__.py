"""`regcli merge`: many scans into one frame."""
