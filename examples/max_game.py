"""The max game of the SHAP paper (Lundberg and Lee, 2017, figure 4).

Three players answer 5, 4 and 0 questions, and the team is paid for its best score. The fair split
is (3, 2, 0): the first two share the 4 that either would have earned. DeepLIFT's rule for
max-pooling credits only the maximum; Max SHAP finds the fair split in one backward pass.
"""

import torch

import deepshap


def compute_profit(answers):
    return answers.amax(1, keepdim=True)


answers, reference = torch.tensor([[5.0, 4.0, 0.0]]), torch.zeros(1, 3)
explainers = {
    "Shapley values": deepshap.ExactExplainer(compute_profit, deepshap.FeatureMasker(reference)),
    "Deep SHAP, Max SHAP rule": deepshap.DeepExplainer(
        compute_profit, reference, max_rule="shapley"
    ),
    "Deep SHAP, cross rule": deepshap.DeepExplainer(compute_profit, reference, max_rule="cross"),
    "LIME": deepshap.LimeExplainer(compute_profit, deepshap.FeatureMasker(reference)),
}
shares = {name: explainer(answers).values.flatten() for name, explainer in explainers.items()}
for name, split in shares.items():
    print(f"{name:26}", *(f"{share:5.2f}" for share in split))
