"""One importer for each source library."""
