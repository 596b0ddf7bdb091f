"""Steps: the loops, the feeder, the back ends that compute them and the ranks that share them."""
