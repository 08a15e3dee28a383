"""`regcli chunks`: re-aligning a run of DA3-Streaming or VGGT-Long."""
