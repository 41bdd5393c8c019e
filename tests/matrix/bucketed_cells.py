"""The cells that take the bucketed path."""

IN_CI = []
OTHERS = []
