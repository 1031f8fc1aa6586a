"""Generates the kernels' machine code. Only the probe that compiles them imports this package.

A weight format (`formats`) says how its blocks unpack into integers and scales. An instruction set
(`targets`) says what its dot product is. `tiles` joins any two, and `matmul` and `attention` are built on it.
"""
