"""Each estimator as a function (game, budget, seed) -> values (outputs, players), std errors."""

import json
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import shap
import torch
from captum.attr import KernelShap

from deepshap import shapley

OUTPUTS = 4


def run_deepshap(game, budget, seed, estimator):
    estimate = shapley.kernel(
        lambda z: game(z.numpy()), game.players, budget, estimator=estimator, seed=seed
    )
    return estimate.values.numpy(), estimate.std_errors.numpy()


def run_shap(game, budget, seed, **options):
    np.random.seed(seed)
    explainer = shap.KernelExplainer(game, np.zeros((1, game.players)))
    values = explainer.shap_values(np.ones(game.players), nsamples=budget - 2, **options)
    return values.T, None


def run_captum(game, budget, seed):
    explainer = KernelShap(lambda z: torch.from_numpy(game(z.numpy())).float())

    def compute_values(output):
        torch.manual_seed(seed)
        full = torch.ones(1, game.players)
        return explainer.attribute(full, 0, output, n_samples=budget, perturbations_per_eval=256)

    return torch.cat([compute_values(output) for output in range(OUTPUTS)]).numpy(), None


def run_shapiq(game, budget, seed, method, python):
    peer = _start_shapiq_process(python)

    def send_request(message):
        print(json.dumps(message), file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline())

    def compute_values(output):
        request = {"method": method, "players": game.players, "budget": budget, "seed": seed}
        reply = send_request({**request, "output": output})
        while "coalitions" in reply:
            reply = send_request(game(np.array(reply["coalitions"])).tolist())
        return reply["values"]

    return np.array([compute_values(output) for output in range(OUTPUTS)]), None


@cache
def _start_shapiq_process(python):
    command = [python, "-W", "ignore", Path(__file__).with_name("shapiq_peer.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
