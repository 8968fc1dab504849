"""Removing a proven shortcut from a model, by refitting its last layer on counterfactual images."""
