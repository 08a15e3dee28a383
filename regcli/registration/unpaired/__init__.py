"""Registration by shape: descriptors, hypotheses, ICP and a verdict."""
