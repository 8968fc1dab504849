import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepshap.shapley import orders


@given(st.none() | st.integers(80, 3000), st.integers(1, 200), st.integers(1, 12))
def test_a_plan_keeps_to_the_budget_and_treats_references_alike(budget, players, references):
    plan = orders.plan_orders(budget, players, references)
    chains = plan.pairs.size
    assert sorted(plan.pairs.flat) == list(range(chains)) and chains % references == 0
    assert min(2, players) <= plan.steps <= players
    assert chains * (2 * plan.steps - 1) <= (budget or max(orders.DEFAULT_BUDGET, 6 * references))


@pytest.mark.parametrize("players", [1, 2, 3, 20, 200])
def test_every_step_is_used_evenly_and_each_order_is_also_reversed(players):
    plan = orders.plan_orders(64, players, 1)
    reveal_steps = orders.draw_orders(plan, np.arange(players), np.random.default_rng(0))
    assert (reveal_steps[plan.pairs].sum(1) == plan.steps - 1).all()
    assert all(np.ptp(np.bincount(row, minlength=plan.steps)) <= 1 for row in reveal_steps)


def test_balanced_orders_share_neighbours_interactions_more_evenly_than_random_ones():
    grid, random = np.arange(49).reshape(7, 7), np.random.default_rng(0)
    interactions = np.stack([grid[:-1, :-1], grid[1:, :-1], grid[:-1, 1:]], -1).reshape(-1, 3)

    def compute_squared_error(reveal_steps):
        # The players of its last step split an interaction. The Shapley value gives each 1/3.
        completing = reveal_steps[:, interactions] == reveal_steps[:, interactions].max(
            2, keepdims=True
        )
        return (((completing / completing.sum(2, keepdims=True)).mean(0) - 1 / 3) ** 2).mean()

    balanced = orders.draw_orders(orders.plan_orders(256, 49, 1), grid, random)
    unbalanced = random.permuted(balanced[::2], axis=1)
    unbalanced = np.concatenate([unbalanced, balanced.max() - unbalanced])
    assert compute_squared_error(balanced) < 0.6 * compute_squared_error(unbalanced)
    assert (balanced[:, grid[1:]] == balanced[:, grid[:-1]]).mean() < 0.5 / (balanced.max() + 1)
