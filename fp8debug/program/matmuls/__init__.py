"""Finds a program's matmuls, pairs backward with forward ones, and names them."""
