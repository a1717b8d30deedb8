"""The library's limits, for the walks that must stop before it is asked."""

MOST_ARGUMENTS = 4096
MOST_RESULTS = 256
MOST_MATRICES = 16
MOST_NESTING = 200
