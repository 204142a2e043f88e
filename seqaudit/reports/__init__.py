"""Output formats and the output directory, shared by all operations. Renderers never compute a verdict."""
