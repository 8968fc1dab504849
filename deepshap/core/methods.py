"""The names of the methods and of the kinds of references. Importing them is instant."""

METHOD_TITLES = {
    "deep": "Deep SHAP",
    "stepped": "Stepped Deep SHAP",
    "gradient": "Expected gradients",
    "lrp": "LRP",
    "kernel": "Kernel SHAP",
    "sampling": "Shapley sampling",
    "exact": "Exact Shapley values",
    "lime": "LIME",
    "linear": "Linear SHAP",
}
REFERENCE_KINDS = ("neutral", "leaves", "mixed", "noise", "blur", "black", "mean")  # default first
MAX_REFERENCES = 16  # drawn from a directory; more change a heatmap little, and each costs a pass
