"""The kinds of operation that have rules, by the names of their primitives."""

from probjax._jaxpr import ARITHMETIC, names

COMPARISONS = names("gt ge lt le")
SINGULAR = names("log log2 log1p sqrt rsqrt pow div integer_pow lgamma digamma")
# Those that are NaN outside a domain.
PARTIAL = SINGULAR - {"div", "integer_pow"}
PARTIAL |= names("asin acos acosh atanh erf_inv igamma igammac regularized_incomplete_beta")
STAIRS = names("floor ceil round rem")
JUMPS = COMPARISONS | STAIRS | names("eq ne sign convert_element_type")
ELEMENTWISE = ARITHMETIC | names(
    "clamp select_n and or xor not shift_left shift_right_logical shift_right_arithmetic "
    "convert_element_type bitcast_convert_type reduce_precision stop_gradient "
    "fma fmuladd polynomial one_minus_square"
)
LAYOUTS = names("reshape transpose squeeze broadcast_in_dim")
# For each primitive that only moves values, the arguments that hold them. The others hold indices.
MOVEMENTS = {
    **dict.fromkeys(LAYOUTS | names("tile rev slice gather dynamic_slice pvary"), slice(1)),
    **dict.fromkeys(names("concatenate stack pad"), slice(None)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
}
SELECTIONS = frozenset(MOVEMENTS) - LAYOUTS
SPLITS = names("split unstack")
REDUCTIONS = names("reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or")
# Operations along one axis, with kinks or strong curves, and the parameter that names the axis.
ALONG = dict.fromkeys(names("cummax cummin cumprod cumlogsumexp top_k"), "axis")
ALONG["sort"] = "dimension"
AXIS_MIXING = REDUCTIONS.union(ALONG)
SIGN_KEEPING = REDUCTIONS | names("add mul div min log1p stop_gradient sort top_k cummax cummin")
SUMS = names("reduce_sum cumsum reduce_window_sum scatter-add")
PRODUCTS = names("dot_general conv_general_dilated")
POOLS = names("reduce_window_max reduce_window_min")
# These have a derivative, but choose between their arguments, and it does not show the choice.
CHOICES = names("scatter-max scatter-min approx_top_k select_and_gather_add select_and_scatter_add")
