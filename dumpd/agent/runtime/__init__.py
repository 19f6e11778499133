"""What the agent needs to know of torch, the model and the process. Every private torch API is used here."""
