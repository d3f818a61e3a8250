"""Matrix products, whitening, the Gaussian mixture, and the choice of float32 or float64."""
