"""The launchers and caches that run the kernels without importing their compilers."""
