"""Reads what a node is and has. It judges nothing and changes nothing."""
