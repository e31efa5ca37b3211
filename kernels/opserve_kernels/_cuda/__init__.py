"""The `cuda` back end. Its kernels are the C++ templates in `source`, and the modules here choose and launch them."""
