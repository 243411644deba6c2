"""How each kind of op becomes passes of kernels over tiles."""
