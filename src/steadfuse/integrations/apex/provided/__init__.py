"""Top-level modules under apex's names, once `search_path` has put this folder on the path."""
