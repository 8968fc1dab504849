import random
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from deepshap import DeepShapError, shapley
from tests.shapley.games import DividendGame, compute_values_by_definition, create_table_game

regression = partial(shapley.kernel, estimator="regression")
SHAPLEY = {"process": shapley.kernel, "regression": regression, "sampling": shapley.sampling}
shapley_estimators = pytest.mark.parametrize("estimate", SHAPLEY.values(), ids=SHAPLEY)
all_estimators = pytest.mark.parametrize(
    "estimate", [*SHAPLEY.values(), shapley.lime], ids=[*SHAPLEY, "lime"]
)
seeds = st.integers(0, 10**6)


def create_random_table(players, seed):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=2**players))


@given(st.integers(1, 5), seeds)
def test_exact_is_the_mean_gain_over_all_orders(players, seed):
    table = create_random_table(players, seed)
    assert_close(
        shapley.exact(create_table_game(table), players).values,
        compute_values_by_definition(table, players),
    )


@shapley_estimators
@pytest.mark.parametrize("players", [1, 2, 3, 7])
def test_a_budget_that_covers_every_coalition_is_exact(estimate, players):
    game = DividendGame(players)
    result = estimate(game, players, 10**9)
    assert_close(result.values, game.values)
    assert result.calls == 2**players and not result.std_errors.any()


@shapley_estimators
@given(st.integers(2, 9), st.integers(0, 60), seeds)
def test_local_accuracy(estimate, players, extra_budget, seed):
    table = create_random_table(players, seed)
    result = estimate(create_table_game(table), players, 4 * players + extra_budget, seed=seed)
    assert_close(result.values.sum(), table[-1] - table[0])
    assert result.std_errors.isfinite().all()


@given(st.integers(2, 6), seeds, st.data())
def test_consistency(players, seed, data):
    """If a player's gains only grow, their value does not fall."""
    player = data.draw(st.integers(0, players - 1))
    table, present = create_random_table(players, seed), torch.arange(2**players) >> player & 1
    better = table + present * create_random_table(players, seed + 1).abs()
    for estimate in (shapley.exact, shapley.kernel):
        before, after = (
            estimate(create_table_game(worths), players).values for worths in (table, better)
        )
        assert after[player] > before[player]


@all_estimators
@pytest.mark.parametrize("budget", [200, 1024])
def test_no_weight_of_an_additive_game_is_zeroed(estimate, budget):
    weights = torch.randn(50).double()
    assert_close(estimate(lambda z: z.double() @ weights + 7, 50, budget).values, weights)


@shapley_estimators
def test_pairwise_effects_are_exact(estimate):
    game = DividendGame(12, largest=2)
    assert_close(estimate(game, 12, 60).values, game.values)


@shapley_estimators
def test_a_constant_game_has_no_values(estimate):
    result = estimate(lambda z: torch.ones(len(z)), 12, 100)
    assert not result.values.any() and not result.std_errors.any()


@all_estimators
@pytest.mark.parametrize(("players", "budget"), [(6, 63), (8, 101), (30, 200)])
def test_no_coalition_is_evaluated_twice_nor_the_budget_exceeded(estimate, players, budget):
    game = DividendGame(players)
    result = estimate(game, players, budget)
    assert len(set(game.evaluated)) == len(game.evaluated) == result.calls <= budget


@all_estimators
def test_the_seed_alone_decides_the_result(estimate):
    game = DividendGame(12)
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    first, again, other = (estimate(game, 12, 100, seed=seed).values for seed in (1, 1, 2))
    assert first.equal(again) and not first.allclose(other)
    assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[2]
    assert (np.random.get_state()[1] == states[1]).all()


@all_estimators
def test_outputs_share_their_calls_and_get_the_values_that_they_would_alone(estimate):
    games = DividendGame(12, seed=1), DividendGame(12, seed=2)
    both = estimate(lambda z: torch.stack([game(z) for game in games], 1), 12, 100)
    assert len(games[0].evaluated) <= 100
    assert_close(both.values, torch.stack([estimate(game, 12, 100).values for game in games]))


@shapley_estimators
@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_the_unit_of_the_worths_does_not_matter(estimate, factor):
    game = DividendGame(12)
    plain, scaled = estimate(game, 12, 100), estimate(lambda z: game(z) * factor, 12, 100)
    assert_close(scaled.values / factor, plain.values)
    assert_close(scaled.std_errors / factor, plain.std_errors)


@shapley_estimators
@pytest.mark.parametrize(("players", "budget"), [(12, 128), (30, 124), (30, 400)])
def test_intervals_cover_the_truth_without_being_loose(estimate, players, budget):
    deviations, errors = [], []
    for seed in range(20):
        game = DividendGame(players, seed)
        result = estimate(game, players, budget, seed=seed)
        deviations.append((result.values - game.values).abs())
        errors.append(result.std_errors)
    deviations, errors = torch.cat(deviations), torch.cat(errors)
    assert (deviations <= 1.96 * errors + 1e-12).double().mean() >= 0.9
    assert budget < 5 * players or errors.norm() < 2 * deviations.norm()


def test_lime_is_the_weighted_least_squares_fit():
    from sklearn.linear_model import LinearRegression
    from sklearn.metrics.pairwise import cosine_distances

    game = DividendGame(10)
    result = shapley.lime(game, 10, 200)
    coalitions = np.array(game.evaluated)
    weights = np.exp(-(cosine_distances(coalitions, np.ones((1, 10)))[:, 0] ** 2) / 0.25**2) ** 0.5
    fit = LinearRegression().fit(coalitions, game(torch.from_numpy(coalitions)), weights)
    assert_close(result.values.numpy(), fit.coef_)


@pytest.mark.parametrize(
    ("estimate", "minimum"),
    [(shapley.kernel, 102), (regression, 102), (shapley.sampling, 198), (shapley.lime, 51)],
)
def test_too_small_a_budget_names_the_minimum_which_is_enough(estimate, minimum):
    with pytest.raises(DeepShapError, match=f"at least {minimum},"):
        estimate(pytest.fail, 50, minimum - 1)
    weights = torch.randn(50).double()
    assert_close(estimate(lambda z: z.double() @ weights, 50, minimum).values, weights)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(shapley.exact, players=21), "limit is 20 players"),
        (partial(shapley.exact, players=10**9), "limit is 20 players"),
        (partial(shapley.kernel, players=40, budget=10**9), "exceeds the limit"),
        (partial(shapley.kernel, players=150_528), "exceeds the limit"),
        (partial(shapley.kernel, players=0), "players=0"),
        (partial(shapley.kernel, players=20, budget=99.5), "budget=99.5"),
        (partial(shapley.kernel, players=20, seed=-1), "seed=-1"),
        (partial(shapley.kernel, players=20, estimator="lasso"), "estimator.*lasso"),
        (partial(shapley.kernel, players=20, tolerance=0), "tolerance=0"),
    ],
)
def test_bad_requests_are_refused_before_any_call(call, message):
    with pytest.raises(DeepShapError, match=message):
        call(pytest.fail)


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (lambda z: 1 / z.sum(1), "NaN or infinity"),
        (lambda z: 1.0, r"returned shape \(\)"),
        (lambda z: torch.zeros(len(z), 2, 2), "returned shape"),
        (lambda z: ["high"] * len(z), "must return numbers"),
    ],
)
def test_invalid_worths_from_the_game_are_errors(game, message):
    with pytest.raises(DeepShapError, match=message):
        shapley.kernel(game, 12, 100)


@pytest.mark.parametrize("estimator", ["process", "regression"])
def test_sampling_stops_at_the_tolerance(estimator):
    game = DividendGame(20)
    loose, tight = (
        shapley.kernel(game, 20, 2000, estimator=estimator, tolerance=t) for t in (0.15, 0.05)
    )
    assert loose.calls < tight.calls < 2000
    assert len(game.evaluated) == loose.calls + tight.calls
    assert tight.std_errors.max() <= 0.05 * tight.values.abs().max()
    assert (tight.values - game.values).abs().max() < 3 * 0.05 * game.values.abs().max()


def test_a_tolerance_out_of_reach_warns():
    with pytest.warns(UserWarning, match="Raise the budget"):
        assert shapley.kernel(DividendGame(20), 20, 200, tolerance=1e-6).calls == 200


def test_a_tolerance_that_takes_every_coalition_ends_exact():
    game = DividendGame(7)
    assert_close(shapley.kernel(game, 7, tolerance=1e-9).values, game.values)


@pytest.mark.parametrize("estimate", [*SHAPLEY.values(), shapley.lime, shapley.exact])
def test_under_a_default_device_only_the_game_runs_there(estimate):
    devices = set()

    def record_devices(coalitions):
        devices.update({coalitions.device.type, torch.zeros(1).device.type})
        return np.arange(len(coalitions)) ** 2.0  # a meta tensor has no numbers to read

    options = {} if estimate is shapley.exact else {"budget": 60}
    with torch.device("meta"):
        result = estimate(record_devices, 9, **options)
    assert devices == {"meta"}
    assert_close(result.values, estimate(record_devices, 9, **options).values)
