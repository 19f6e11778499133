"""A GPU for tests: the real one, or a simulated one behind the same calls of torch.cuda.

The simulated device computes on the CPU at once, and checks that CUDA would have had to compute the same. Work that no
stream, event or edge of a graph puts in order is a fault, and a copy reaches the host only when the host waits for it.
"""
