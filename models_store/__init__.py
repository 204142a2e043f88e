"""The service's persistence layer: content-addressed blobs and SQL records."""
