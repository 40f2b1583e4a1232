"""Stages that lessen what a recipe does to a forward product, fitted to calibration batches."""
