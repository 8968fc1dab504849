import torch
import torch.nn.functional as F

from deepshap.repairing.refit import refit_layer


def create_features(classes, class_count, has_shortcut, seed=0):
    """One noisy feature per class, and a last one that is 3 with the shortcut."""
    noise = torch.randn(len(classes), class_count, generator=torch.Generator().manual_seed(seed))
    evidence = F.one_hot(classes, class_count) + 0.1 * noise
    return torch.cat([evidence, 3 * has_shortcut[:, None]], 1)


def create_weight(class_count):
    """Each class reads its own feature, and class 0 reads the shortcut too."""
    return 5 * torch.cat([torch.eye(class_count), torch.eye(class_count)[:, :1]], 1)


def test_classes_that_the_images_lack_are_kept():
    classes = torch.arange(60) % 5
    plain, marked = (create_features(classes, 20, torch.full((60,), x)) for x in (0.0, 1.0))
    views, targets = torch.stack([plain, plain, marked], 1), F.one_hot(classes, 20).float()

    refit = refit_layer(views, targets, create_weight(20), torch.zeros(20), True, 1)

    all_classes = torch.arange(20).repeat(2)
    features = create_features(all_classes, 20, torch.arange(40) // 20, seed=1)
    assert torch.equal(F.linear(features, refit.weight, refit.bias).argmax(1), all_classes)


def test_a_shortcut_that_cannot_be_removed_from_its_class_is_unlearnt_without_a_bias():
    classes = torch.arange(60) % 2
    unchanged = create_features(classes, 2, classes == 0)
    added = create_features(classes, 2, 1 + (classes == 0))
    views, weight = torch.stack([unchanged, unchanged, added], 1), create_weight(2)

    refit = refit_layer(views, F.one_hot(classes).float(), weight, None, True, 0)

    swapped = create_features(classes, 2, classes == 1, seed=1)
    assert refit.bias is None
    assert not F.linear(swapped, weight).argmax(1).any()
    assert torch.equal(F.linear(swapped, refit.weight).argmax(1), classes)
