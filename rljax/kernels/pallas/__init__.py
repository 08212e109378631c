"""The Pallas kernels. Each is imported only when it is chosen."""
