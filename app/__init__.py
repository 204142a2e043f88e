"""The HTTP service: routes, authentication and errors. It never imports torch or Polars."""
