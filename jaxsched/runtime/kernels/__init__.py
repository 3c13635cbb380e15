"""Compiles a pure JAX function of one stream to a kernel for a CPU or an NVIDIA GPU. `call.kernel` is the way in."""
