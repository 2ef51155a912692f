"""APTPlus and GDA."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge as ReferenceRidge

from aptune.backbone.encoder import Encoder
from aptune.backbone.outputs import Features
from aptune.backbone.views import CENTER, MIRROR, Preprocessing
from aptune.cache.disk import FeatureCache
from aptune.cache.store import FeatureStore
from aptune.cli import main
from aptune.datasets.sampling import sample_shots
from aptune.engine.loaders import Loader
from aptune.engine.solver import gather_features
from aptune.methods import gda
from aptune.methods.aptplus import APTPlus, APTPlusSettings, expand_template
from aptune.methods.closed_form import iter_fold_masks
from aptune.methods.ridge import Ridge, RidgeProblem
from aptune.methods.stacking import PRIOR_WEIGHTS, Terms, fit_factors
from aptune.runs.directory import RunDirectory

TRAINERS = ["APTPlus", "GDA"]


@pytest.fixture(scope="module")
def digit_task(backbone, digits, tmp_path_factory):
    """A model factory, and the features and labels of 8 shots per class and 200 test images."""
    cache = FeatureCache(tmp_path_factory.mktemp("cache"), 2**28)
    store = FeatureStore(Encoder(backbone, Preprocessing()), cache, APTPlus.outputs)
    loaders = [
        Loader.from_items(store, i) for i in (sample_shots(digits, 8, 1).train_x, digits.test[:200])
    ]
    text = backbone.encode_text([f"a photo of the digit {name}." for name in digits.classnames])

    def make_model(method_name="APTPlus", classes=slice(None), **settings):
        if method_name == "GDA":
            return gda.GDA(text[classes], 100.0)
        return APTPlus(text[classes], 100.0, backbone.blank_features, APTPlusSettings(**settings))

    return make_model, *((gather_features(x, False)[0], x.labels) for x in loaders)


def select_rows(features, rows):
    return Features({name: value[rows] for name, value in features.items()})


def compute_accuracy(logits, labels):
    return float((logits.argmax(1) == labels).float().mean())


@pytest.mark.parametrize("excluded_count", [0, 5], ids=["all rows", "five excluded"])
@pytest.mark.parametrize("width", [6, 50], ids=["primal", "dual"])
def test_ridge_matches_scikit_learn_and_the_reference_discriminant(
    width, excluded_count, monkeypatch
):
    monkeypatch.setattr("aptune.methods.ridge._BLOCK_SIZE", 5)
    torch.manual_seed(0)
    labels = torch.tensor([0] * 12 + [1] * 5 + [2] * 7)
    x, excluded = torch.randn(24, width).double(), torch.zeros(24, dtype=torch.bool)
    excluded[: 5 * excluded_count : 5] = True
    column_scales = torch.tensor([0.3] * 2 + [1.5] * (width - 2)).double()
    ridge = Ridge(RidgeProblem(x, labels, [2, width - 2]), column_scales, 0.7)
    regression, discriminant, bias = ridge.solve_without(excluded)
    weights = (8 / labels.bincount().double())[labels][~excluded]
    x, labels = x[~excluded] * column_scales, labels[~excluded]
    reference = ReferenceRidge(0.7, fit_intercept=False).fit(x, F.one_hot(labels), weights)
    np.testing.assert_allclose(regression.T, reference.coef_, atol=1e-8)
    means = torch.stack([x[labels == c].mean(0) for c in range(3)])
    within = (x - means[labels]) * weights.sqrt()[:, None]
    expected = 0.7 * torch.linalg.solve(within.T @ within + 0.7 * torch.eye(width), means.T)
    torch.testing.assert_close(discriminant, expected)
    torch.testing.assert_close(bias, -(means @ expected).diagonal() / 2)


def test_gda_scores_are_gaussian_log_likelihoods():
    torch.manual_seed(0)
    x, labels, query = torch.randn(1, 9, 4).double(), torch.arange(9) % 3, torch.randn(5, 4)
    means = x[0].view(3, 3, 4).mean(0)
    within = x[0] - means[labels]
    covariance = (within.T @ within + 4 * x[0].var(0, unbiased=False).mean() * torch.eye(4)) / 10
    expected = torch.distributions.MultivariateNormal(means, covariance).log_prob(query[:, None])
    actual = F.linear(query, *gda.fit_gaussians(x, labels))
    torch.testing.assert_close(actual.softmax(1), expected.softmax(1).float())


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.randoms())
def test_folds_exclude_each_shot_once_and_keep_every_class(counts, rng):
    labels = [label for label, count in enumerate(counts) for _ in range(count)]
    rng.shuffle(labels)
    labels = torch.tensor(labels)
    masks = list(iter_fold_masks(labels))
    assert all(len(labels[~mask].unique()) == len(counts) for mask in masks)
    exclusion_counts = sum((mask.int() for mask in masks), torch.zeros_like(labels))
    assert torch.equal(exclusion_counts, (labels.bincount()[labels] > 1).long())


def test_stacking_finds_the_true_factors_from_many_rows_and_keeps_the_prior_on_few():
    torch.manual_seed(0)
    terms, true_factors = torch.randn(5000, 4, 2), torch.tensor([2.0, 0.0])
    labels = torch.distributions.Categorical(logits=terms @ true_factors).sample()
    torch.testing.assert_close(fit_factors(terms, labels)[0], true_factors, atol=0.1, rtol=0)
    torch.testing.assert_close(
        fit_factors(terms[:1], labels[:1])[0], torch.ones(2), atol=0.7, rtol=0
    )


@pytest.mark.slow
def test_the_stored_model_is_the_weighted_sum_of_its_terms(digit_task):
    make_model, (shots, labels), (test, _) = digit_task
    model = make_model(without=("inner", "left_out"))
    model.fit([shots], labels)
    column_scales, logits = model.compute_column_scales(0.0), model.compute_zero_shot_logits(test)
    inputs = model.standardize_shots([shots])
    problem = RidgeProblem(inputs.features, labels, model.group_widths)
    ridge = Ridge(problem, column_scales, model.settings.ridge)
    terms = Terms(ridge, inputs, excluded=labels < 0)
    x = model.standardize_features(test) * column_scales
    values = terms.compute_values(x, logits, logits.softmax(1).sqrt())
    expected = values @ torch.tensor(PRIOR_WEIGHTS[8])
    torch.testing.assert_close(model(test).softmax(1), expected.softmax(1), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_on_real_digits_aptplus_beats_gda_which_beats_zero_shot(digit_task):
    make_model, (shots, labels), (test, test_labels) = digit_task
    models = [make_model("APTPlus"), make_model("GDA"), make_model("APTPlus", without=("inner",))]
    for model in models:
        model.fit([shots], labels)
    plus, baseline, top_only = (compute_accuracy(model(test), test_labels) for model in models)
    assert plus > 0.8 and plus > max(baseline, top_only)
    assert baseline > compute_accuracy(models[0].compute_zero_shot_logits(test), test_labels) + 0.4
    assert float(models[0](test).softmax(1).amax(1).mean()) == pytest.approx(plus, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method_name", TRAINERS)
@pytest.mark.parametrize("rows", [[0], [0, 8], [0, 0, 0], [0, 1, 2, 8, 16, 17], range(0, 80, 8)])
def test_any_number_of_shots_in_any_classes_gives_finite_logits(digit_task, method_name, rows):
    make_model, (shots, labels), (test, _) = digit_task
    model = make_model(method_name)
    model.fit([select_rows(shots, list(rows))], labels[list(rows)])
    assert model(test).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("method_name", TRAINERS)
def test_classes_match_by_name_and_unseen_classes_keep_zero_shot_logits(digit_task, method_name):
    make_model, (shots, labels), (test, _) = digit_task
    trained = make_model(method_name, slice(5))
    trained.fit([select_rows(shots, labels < 5)], labels[labels < 5])
    order = [7, 3, 9, 0, 1, 8, 4, 2, 6, 5]
    superset = make_model(method_name, order)
    superset.load_state_dict(superset.match_classes(trained.state_dict(), "01234", "7390184265"))
    logits, zero_shot, seen = (
        superset(test),
        superset.compute_zero_shot_logits(test),
        torch.tensor(order) < 5,
    )
    torch.testing.assert_close(
        logits[:, [order.index(c) for c in range(5)]], trained(test), atol=1e-3, rtol=0
    )
    assert torch.equal(logits[:, ~seen], zero_shot[:, ~seen])
    assert torch.equal(seen[logits.argmax(1)], seen[zero_shot.argmax(1)])
    disjoint = make_model(method_name, slice(5, 10))
    disjoint.load_state_dict(disjoint.match_classes(trained.state_dict(), "01234", "56789"))
    assert torch.equal(disjoint(test), disjoint.compute_zero_shot_logits(test))


def test_expand_template_keeps_the_suffix_and_skips_other_prefixes():
    templates = expand_template("a photo of a {}, a type of pet.")
    assert len(set(templates)) == 7 and all(
        text.endswith("{}, a type of pet.") for text in templates
    )
    assert expand_template("{} texture.") == ["{} texture."]


def test_mirror_view_is_the_flipped_center_crop(digits):
    (image,) = Loader.from_items(None, digits.test[:1]).images
    center, mirror = (
        Preprocessing().crop_image(image.decode_image(), "", n) for n in (CENTER, MIRROR)
    )
    assert np.array_equal(np.asarray(center)[:, ::-1], mirror) and center != mirror


@pytest.mark.slow
@pytest.mark.parametrize("trainer", TRAINERS)
def test_logits_depend_only_on_the_shots_and_are_restored_from_the_checkpoint(
    train, edit_split, trainer
):
    def replace_val_split(split):
        split["val"], split["test"] = split["test"][8:], split["test"][:8]

    run = train("run", trainer=trainer)
    logits = np.load(run / "logits.npy")
    tested = train("tested", "--eval-only", "--model-dir", run, trainer=trainer)
    assert np.array_equal(np.load(tested / "logits.npy"), logits)
    assert "after epoch 1" in (train("run", trainer=trainer) / "log.txt").read_text()
    assert np.array_equal(np.load(run / "logits.npy"), logits)
    edit_split(replace_val_split)
    other = train("other", trainer=trainer, opts=["TEST.FINAL_MODEL", "best_val"])
    np.testing.assert_allclose(np.load(other / "logits.npy"), logits[:8], atol=1e-3)


@pytest.mark.slow
def test_plus_config_supports_a_resnet_and_ood_detection(root, tmp_path, run_failing_command):
    arguments = ["run", "caltech101", "--config", "plus", "--seeds", "1", "--data", str(root)]
    arguments += ["--output", str(tmp_path), "--backbone", "RN50"]
    assert main(arguments) == 0
    (run,) = tmp_path.glob("caltech101/APTPlus/vit_b16_*_16shots/seed1")
    assert RunDirectory(run).read_metrics()["accuracy"] > 70
    assert main(["ood", str(run), "--against", "caltech101", "--keep-overlap"]) == 0
    assert "Did you mean inner?" in run_failing_command(
        *arguments, "TRAINER.APTPLUS.WITHOUT", "['iner']"
    )
