"""The structs of ggml's CPU backend that kernels read and join. Check them when the engine is upgraded."""

from ctypes import Structure, c_char, c_int, c_int32, c_int64, c_size_t, c_void_p


class Tensor(Structure):
    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
    )


class ComputeParams(Structure):
    _fields_ = (
        ("ith", c_int),
        ("nth", c_int),
        ("wsize", c_size_t),
        ("wdata", c_void_p),
        ("threadpool", c_void_p),
    )


class BufferType(Structure):
    _fields_ = (("functions", c_void_p * 8), ("device", c_void_p), ("context", c_void_p))
