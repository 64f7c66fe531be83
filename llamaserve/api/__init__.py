"""HTTP: each dialect turns a body into a request, and events into frames."""
