"""What the controller keeps of its own: its database, its logs, and the queues that write them."""
