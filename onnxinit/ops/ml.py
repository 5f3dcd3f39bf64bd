"""The operators of `ai.onnx.ml`, which keep what they learned in attributes."""

from onnxinit.ops.facts import Kind, Role
from onnxinit.ops.facts import Trait as T
from onnxinit.ops.rows import row


def _all(role: Role, names: str) -> dict[str, Role]:
    return dict.fromkeys(names.split(), role)


_LINEAR = {"coefficients": Role.WEIGHT, "intercepts": Role.BIAS}
_LABELS = _all(Role.LABEL, "classlabels_ints classlabels_strings")
_WIDE_LABELS = _all(Role.LABEL, "classlabels_int64s classlabels_strings")
_DEFAULTS = _all(Role.BIAS, "default_float default_int64 default_tensor") | {"default_string": Role.VOCABULARY}

ROWS = [
    *row("LinearClassifier", Kind.LAYER, "X", T.PREDICTS, layout="linear_model", linear=False,
         attributes=_LINEAR | _LABELS),
    *row("LinearRegressor", Kind.LAYER, "X", layout="linear_model", linear=False, attributes=_LINEAR),
    *row("Scaler", Kind.NORM, "X", attributes={"offset": Role.BIAS, "scale": Role.SCALE}),
    *row("ArrayFeatureExtractor", Kind.OTHER, "X, Y: index", T.PICKS, T.PICKS_FEATURES),
    *row("Binarizer", Kind.OTHER, "X", attributes={"threshold": Role.THRESHOLD}),
    *row("Imputer", Kind.OTHER, "X", attributes=_all(Role.BIAS, "imputed_value_floats imputed_value_int64s")),
    *row("OneHotEncoder", Kind.OTHER, "X", attributes=_all(Role.VOCABULARY, "cats_int64s cats_strings")),
    *row("CategoryMapper", Kind.OTHER, "X", T.PICKS,
         attributes=_all(Role.VOCABULARY, "cats_int64s cats_strings") | _DEFAULTS),
    *row("DictVectorizer", Kind.OTHER, "X", attributes=_all(Role.VOCABULARY, "int64_vocabulary string_vocabulary")),
    *row("LabelEncoder", Kind.OTHER, "X", T.PICKS,
         attributes=_all(Role.VOCABULARY, "keys_floats keys_int64s keys_strings keys_tensor classes_strings")
         | _all(Role.VOCABULARY, "values_int64s values_strings")
         | _all(Role.DATA, "values_floats values_tensor") | _DEFAULTS),
    *row("ZipMap", Kind.OTHER, "X", attributes=_WIDE_LABELS),
    # One attribute stands for the whole of each of these, so that one --keep keeps it.
    *row("TreeEnsemble", Kind.OTHER, "X", attributes={"leaf_weights": Role.OPAQUE}),
    *row("TreeEnsembleRegressor", Kind.OTHER, "X", attributes={"nodes_nodeids": Role.OPAQUE}),
    *row("TreeEnsembleClassifier", Kind.OTHER, "X", T.PREDICTS,
         attributes={"nodes_nodeids": Role.OPAQUE} | _WIDE_LABELS),
    *row("SVMRegressor", Kind.OTHER, "X", attributes={"coefficients": Role.OPAQUE}),
    *row("SVMClassifier", Kind.OTHER, "X", T.PREDICTS, attributes={"coefficients": Role.OPAQUE} | _LABELS),
]  # fmt: skip
