import numpy as np
import pytest

from onnx_opt import OnnxOptError
from tests.rewriter.ops.differential import agree, floats, run

ML = {"domain": "ai.onnx.ml", "opset": 3}
WORDS = np.array([["a b  c", ""], [" é-b- ", "B"]], object)


@pytest.mark.parametrize("attributes", [{}, {"delimiter": "-"}, {"delimiter": " ", "maxsplit": 1}, {"maxsplit": 1}])
def test_string_split(attributes):
    agree("StringSplit", WORDS, outputs=2, opset=20, **attributes)


def test_strings():
    agree("StringConcat", WORDS, WORDS[0], opset=20)
    agree("RegexFullMatch", np.array(["ab", "é", ""], object), pattern=r"\w*", opset=20)
    with pytest.raises(OnnxOptError, match="POSIX"):
        run("RegexFullMatch", WORDS, pattern="[[:alpha:]]", opset=20)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("indexes", [[0, 1, 2, 3], [2, 0, 3, 1]])
def test_tf_idf(mode, indexes):
    pool = {"pool_int64s": [1, 2, 0, 1, 2, 2], "ngram_counts": [0, 2], "ngram_indexes": indexes}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 2}
    x = np.random.default_rng(0).integers(0, 3, (3, 9))
    agree("TfIdfVectorizer", x, mode=mode, weights=[0.5, 2.0, 3.0, 4.0], **pool, **lengths)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("ArrayFeatureExtractor", [floats(4), [[3], [0]]], {}),
        ("Binarizer", [floats(2, 3)], {"threshold": 0.2}),
        ("Scaler", [floats(2, 2)], {"offset": [1.0, 2.0], "scale": [3.0, 4.0]}),
        *(("Normalizer", [floats(4, 3)], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Imputer", [np.float32([[np.nan, 1]])], {"imputed_value_floats": [5.0, 6.0], "replaced_value_float": np.nan}),
        ("FeatureVectorizer", [floats(2, 3), floats(2, 1)], {"inputdimensions": [2, 2]}),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["B", ""]}),
        ("CategoryMapper", [WORDS], {"cats_strings": ["B"], "cats_int64s": [7]}),
        ("LabelEncoder", [[1, 5]], {"keys_int64s": [1], "values_strings": ["x"], "default_string": "?"}),
        ("LabelEncoder", [np.float32([0.1, 2])], {"keys_floats": [0.1], "values_int64s": [4]}),
        ("ZipMap", [floats(2, 2)], {"classlabels_strings": ["a", "b"]}),
        ("LinearRegressor", [floats(3, 2)], {"coefficients": [1.0, 2.0], "intercepts": [3.0]}),
    ],
)
def test_features(op, inputs, attributes):
    agree(op, *inputs, **attributes, **ML)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
def test_linear_classifier(transform):
    model = {"coefficients": floats(6).tolist(), "intercepts": [0.0, 1.0, -1.0], "classlabels_strings": ["a", "b", "c"]}
    agree("LinearClassifier", floats(9, 2), post_transform=transform, outputs=2, **model, **ML)


def forest(vote, targets, weights):
    """Three trees of three branches and four leaves."""
    modes = ["BRANCH_LEQ", "BRANCH_GT", "BRANCH_LT", *["LEAF"] * 4]
    return {
        "nodes_treeids": [tree for tree in range(3) for _ in modes],
        "nodes_nodeids": list(range(7)) * 3,
        "nodes_modes": modes * 3,
        "nodes_featureids": [node % 4 for node in range(21)],
        "nodes_values": (floats(21) / 2).tolist(),
        "nodes_truenodeids": [1, 3, 5, 0, 0, 0, 0] * 3,
        "nodes_falsenodeids": [2, 4, 6, 0, 0, 0, 0] * 3,
        "nodes_missing_value_tracks_true": [node % 2 for node in range(21)],
        f"{vote}_treeids": [tree for tree in range(3) for _ in range(4 * targets)],
        f"{vote}_nodeids": [leaf for leaf in (3, 4, 5, 6) for _ in range(targets)] * 3,
        f"{vote}_ids": list(range(targets)) * 12,
        f"{vote}_weights": weights.tolist(),
    }


SAMPLES = np.where(floats(50, 4, seed=1) > 1, np.nan, floats(50, 4))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_tree_regressor(aggregate):
    trees = forest("target", 2, floats(24))
    agree(
        "TreeEnsembleRegressor",
        SAMPLES,
        n_targets=2,
        aggregate_function=aggregate,
        base_values=[1.0, 2.0],
        **trees,
        **ML,
    )


@pytest.mark.parametrize(
    ("classes", "scored", "weights", "attributes"),
    [
        (3, 3, floats(36), {"post_transform": "SOFTMAX", "base_values": [0.1, 0.2, 0.3]}),
        (3, 3, floats(36), {}),
        (2, 1, floats(12), {"post_transform": "LOGISTIC", "base_values": [0.1]}),
        (2, 1, floats(12), {}),
        (2, 1, abs(floats(12)) / 4, {}),
    ],
)
def test_tree_classifier(classes, scored, weights, attributes):
    trees = forest("class", scored, weights)
    agree("TreeEnsembleClassifier", SAMPLES, classlabels_int64s=range(classes), outputs=2, **attributes, **trees, **ML)


def test_a_class_without_votes_scores_zero():
    trees = forest("class", 2, -abs(floats(24)))
    labels, scores = run("TreeEnsembleClassifier", SAMPLES, classlabels_int64s=[5, 6, 7], outputs=2, **trees, **ML)
    assert (labels == 7).all()
    assert (scores[:, 2] == 0).all()
