import numpy as np
import pytest
import shap
import torch
from scipy.stats import gmean
from torch.testing import assert_close

from deepshap import shapley
from deepshap.shapley import design, gaussian_process
from deepshap.shapley.coalitions import canonicalise_pairs, sample_leverage_pairs
from deepshap.shapley.prior import EFFECTS, Coalitions
from tests.shapley.games import DividendGame, compute_values_by_definition

effects = pytest.mark.parametrize("effect", EFFECTS, ids=lambda effect: type(effect).__name__)
ALL_COALITIONS = Coalitions(np.arange(32)[:, None] >> np.arange(5) & 1 == 1)
W = torch.tensor([0.5, 1.0, 2.0, 0.8, 1.3]).double()


@effects
def test_closed_forms_are_the_shapley_values_of_the_covariance(effect):
    cross_covariance = compute_values_by_definition(
        effect.compute_covariance(ALL_COALITIONS, ALL_COALITIONS, W), 5
    ).T
    assert_close(effect.compute_cross_covariance(ALL_COALITIONS, W), cross_covariance)
    assert_close(
        effect.compute_value_covariance(W), compute_values_by_definition(cross_covariance, 5)
    )


@effects
def test_every_effect_is_odd(effect):
    covariance = effect.compute_covariance(ALL_COALITIONS, ALL_COALITIONS, W)
    assert_close(covariance.flip(0), -covariance)


@effects
def test_slopes_match_finite_differences(effect):
    cotangent = torch.randn(32, 32).double()
    steps = 1e-6 * torch.eye(5).double()
    differences = [
        effect.compute_covariance(ALL_COALITIONS, ALL_COALITIONS, W + h)
        - effect.compute_covariance(ALL_COALITIONS, ALL_COALITIONS, W - h)
        for h in steps
    ]
    assert_close(
        effect.compute_gradient(ALL_COALITIONS, W, cotangent),
        (torch.stack(differences) * cotangent).sum((1, 2)) / 2e-6,
    )


def test_the_process_has_a_lower_error_than_the_regression_and_shap():
    process, regression, peer = [], [], []
    for seed in range(5):
        game = DividendGame(12, seed)
        process.append(game.compute_error(shapley.kernel(game, 12, 512, seed=seed)))
        regression.append(game.compute_error(shapley.kernel(game, 12, 512, estimator="regression")))
        np.random.seed(seed)
        explainer = shap.KernelExplainer(
            lambda z, game=game: game(torch.from_numpy(z > 0)).numpy(), np.zeros((1, 12))
        )
        values = torch.from_numpy(explainer.shap_values(np.ones(12), nsamples=510, l1_reg=0))
        peer.append(game.compute_error(shapley.Estimate(values, None, 512)))
    assert gmean(process) < min(gmean(regression), gmean(peer)) / 4


def test_a_nearly_additive_game_is_not_shrunk_at_the_minimum_budget():
    game = DividendGame(30)
    game.dividends[30:] *= 1e-4
    game.values = game.dividends / game.interactions.sum(1) @ game.interactions
    assert game.compute_error(shapley.kernel(game, 30, 62)) < 1e-5


def test_one_further_block_gives_the_exact_posterior(monkeypatch):
    game = DividendGame(12)
    monkeypatch.setattr(gaussian_process, "_FIT_PAIRS", 100)
    unblocked = shapley.kernel(game, 12, 400)
    monkeypatch.setattr(gaussian_process, "_EXACT_PAIRS", 100)
    assert_close(shapley.kernel(game, 12, 400).values, unblocked.values, atol=1e-5, rtol=0)


def test_many_blocks_keep_lowering_the_error(monkeypatch):
    monkeypatch.setattr(gaussian_process, "_EXACT_PAIRS", 128)
    monkeypatch.setattr(gaussian_process, "_BLOCK", 64)
    game = DividendGame(20)
    few, many = (game.compute_error(shapley.kernel(game, 20, budget)) for budget in (256, 1500))
    assert many < few / 4


@pytest.mark.parametrize("worth", [lambda z: z.sum(1) > 6, lambda z: z.all(1)])
def test_a_game_of_size_alone_is_shared_evenly(worth):
    assert_close(shapley.kernel(worth, 12, 400).values, torch.ones(12).double() / 12)


def test_more_players_than_the_design_takes():
    game = DividendGame(150)
    regression = shapley.kernel(game, 150, estimator="regression")
    assert game.compute_error(shapley.kernel(game, 150)) < game.compute_error(regression)


def test_rounding_in_the_game_barely_moves_the_values():
    game = DividendGame(20)
    rounded = shapley.kernel(lambda z: game(z).float(), 20, 300)
    assert_close(rounded.values, shapley.kernel(game, 20, 300).values, atol=1e-5, rtol=0)


def test_the_design_does_not_depend_on_the_number_of_threads():
    threads, designs = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            designs.append(design._compute_design.__wrapped__(14, 24))
    finally:
        torch.set_num_threads(threads)
    assert (designs[0] == designs[1]).all()


def test_sizes_are_sampled_evenly_until_exhausted():
    pairs = sample_leverage_pairs(10, 101, np.random.default_rng(0))
    sizes = np.minimum(pairs.sum(1), 10 - pairs.sum(1))
    assert np.bincount(sizes).tolist() == [1, 10, 22, 22, 23, 23]
    assert len(np.unique(canonicalise_pairs(pairs), axis=0)) == 101
