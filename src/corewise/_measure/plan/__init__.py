"""Predicts a model's memory and speed from its config alone, on this machine or on one that is described."""
