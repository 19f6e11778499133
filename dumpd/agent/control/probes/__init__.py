"""Answers the controller's questions about this process, such as where it hangs."""
