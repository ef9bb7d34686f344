"""Actors on Ray: joining a cluster, placing actors on nodes, and shipping the user's code to them."""
