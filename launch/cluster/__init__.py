"""Serves replicas of a model behind one address. Ray Serve places, checks, restarts and chooses among them."""
