"""`steadfuse bench`: the ops and their installed peers, side by side in one run."""
