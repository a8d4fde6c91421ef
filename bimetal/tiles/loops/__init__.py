"""One class for each K loop."""
