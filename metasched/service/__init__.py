"""The HTTP service. `client` needs the standard library alone, and `server` the service extra."""
