"""The companion kernels: splines, an X-ray likelihood, a hash table and QKAN, each usable on its own."""
