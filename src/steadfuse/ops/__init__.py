"""One folder for each family of ops."""
