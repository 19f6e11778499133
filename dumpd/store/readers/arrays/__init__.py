"""Reads arrays that any program saved: a `.npz` or `.safetensors` file, or a folder of `.npy` files."""
