"""Works out what a capture will keep: which modules, which tensors and which steps."""
