"""Recipes, quantized arrays and mergeable statistics."""
