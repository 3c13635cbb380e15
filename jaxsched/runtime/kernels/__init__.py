"""Compiles a pure JAX function of one stream to a kernel for a CPU or an NVIDIA GPU. `call.kernel` is the way in.

A function passes through these files:

    flatten      its jaxpr becomes a `program`, with `rewrites` and `functions` in place of complex primitives
    analysis     what is dead, what differs between streams, and when each array is last read
    lowering     LLVM IR for its loops, branches and updates, by the tables in `elementwise`, `arrays` and `reductions`
    module       that code, joined to JAX's buffers by a `transpose` for lanes
    cpu, cuda    machine code or PTX, through the `compiler`, as one operation inside `jit`
"""
