"""The HTTP server: access, routes and the operator's page."""
