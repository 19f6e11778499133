"""Stages CUDA tensors through a ring of device memory, so that the model never waits for its device."""
