"""shapiq's estimators, in a process of their own because shapiq needs Python 3.12.

It reads a request, asks for the worths of coalitions, and answers with values, all as JSON lines.
"""

import json
import sys

import numpy as np
import shapiq.approximator as approximators


def send_message(**message):
    print(json.dumps(message), flush=True)


def estimate_values(method, players, budget, seed, output):
    def evaluate_game(coalitions):
        send_message(coalitions=np.atleast_2d(coalitions).astype(int).tolist())
        return np.array(json.loads(input()))[:, output]

    options = {"index": "SV"} if method == "RegressionMSR" else {}
    approximator = getattr(approximators, method)(players, random_state=seed, **options)
    estimate = approximator.approximate(budget, evaluate_game)
    return [float(estimate[(player,)]) for player in range(players)]


if __name__ == "__main__":
    for line in sys.stdin:
        send_message(values=estimate_values(**json.loads(line)))
