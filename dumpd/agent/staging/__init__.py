"""Copies values out of the model's memory, within a budget of bytes. Only this folder tells devices apart."""
