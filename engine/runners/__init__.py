"""Models and kernels, behind one interface."""
