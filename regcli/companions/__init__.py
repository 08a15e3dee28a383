"""The companion kernels, each usable on its own: spline, xray, hashtable and qkan.

`dispatch` decides where the work is done, and `choices` lists the values of their options. The
four folders use the same file names:

    __init__  the public functions and classes
    inputs    the types of the inputs, and their checks
    cpu       the computation in NumPy or Numba
    gpu       the launches of the Triton kernels
    tensors   torch tensors and autograd; the hash table has no gradient and needs none
    files     the command's job: files in, files and a report out
"""
