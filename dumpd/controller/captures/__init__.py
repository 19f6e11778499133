"""The captures in the controller's folder: finding, describing, collecting and deleting them."""
