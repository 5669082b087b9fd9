"""The kernels that attend over a packed sequence, and the operators that hide them from the compiler."""
