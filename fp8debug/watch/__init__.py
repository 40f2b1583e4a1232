"""Finds the matmuls of a function, names them, taps them and emits their statistics."""
