"""Records a compiled call at its products and kernels, and lets eager go on from those values."""
