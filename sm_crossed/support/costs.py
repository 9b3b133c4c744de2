"""Every threshold that chooses between two ways of getting the same answer.

None of them changes an exact result. They were fitted by timing both ways, on one core of a 2020s x86 server with
OpenBLAS, for the cases in benchmarks/fits.py and benchmarks/scale.py.
Being off by a factor of two costs little, since the ways then take about as long.
"""

# ---- Stacks of small matrices, in rows of a block and numbers of blocks (support/blocks.py).
# BLAS pays a fixed price for each matrix. For many tiny ones, arithmetic along the stack is far quicker.
TINY_BLOCK = 3
MANY_BLOCKS = 300
# From this size on, a block is worth its own call to LAPACK.
LARGE_BLOCK = 40
# Blocks this large are worth BLAS's threads, as are products of so many multiplications.
THREADED_BLOCK = 300
HEAVY_PRODUCT = 3e6
# With this many multiplications for each ancestor, one BLAS call an ancestor beats working node by node.
ANCESTOR_PRODUCT = 30_000
# Up to this many effects a level, a table of all pairs of their entries is small.
NARROW_FACTOR = 6

# ---- Sizes of work arrays, in numbers.
NUMBERS_IN_CACHE = 5e4
NUMBERS_PER_RUN = 2e5  # Of the vectors that conjugate gradients work on at once.
LEAST_COLUMNS = 8  # In such a run, to share the reading of the sparse matrices.
LEAST_SOLVES = 64  # In one chunk of exact conditional variances.
NUMBERS_PER_BATCH = 1e6
NUMBERS_PER_GENERALISED_BATCH = 5e5
LARGEST_BATCH = 250  # Of fits that run side by side.
NUMBERS_PER_DIRECTIONS = 3e5  # Of a residual model's changes in V, along the directions that are taken together.
NUMBERS_PER_CHUNK = 2e6
ENTRIES_PER_GRAM = 8e5  # Of Z, in one sparse product Z′Z.
# So many copies of each panel are alive at the peak of a step.
PANEL_COPIES = 7
# And in the iterative solver, so many numbers for each effect.
ITERATIVE_VECTORS = 150

# ---- Short cuts of the generalised models (kinds/generalised/).
# Merging equal rows repays its own cost from this many rows, if it leaves at most this share of them.
LEAST_ROWS_TO_MERGE = 1000
MOST_ROWS_LEFT = 0.7
# Rows times nodes. Up to the first, padding costs less than another panel; beyond the second, arrays leave the cache.
SMALL_PANEL = 10_000
LARGE_PANEL = 100_000
NODES_PER_BATCH = 200_000  # Times rows, over the members that quadrature evaluates side by side.
# A fit takes about as long as so many linear ones, and so many seconds for each row.
LINEAR_FITS = 3
GENERALISED_ROW = 3e-6

# ---- Short cuts of the residual models (kinds/residual/).
# Merging repays its cost for a pattern with so many subjects beyond its visits, in a model with so many numbers.
LEAST_SURPLUS = 16
LEAST_NUMBERS_TO_MERGE = 20_000
MOST_MERGED_NUMBERS = 1500  # For each subject.
# Beyond so many visits, or so many numbers for each subject, the tables cost more than they save.
MOST_TABLED_VISITS = 24
MOST_TABLED_NUMBERS = 2500
# With so many numbers in its rows a fit may take seconds, and with so many each step does.
NOTICEABLE_NUMBERS = 2e6
SLOW_NUMBERS = 3e7

# ---- The stages, in floating-point operations or the time that so many take (algebra/routes.py).
STAGE_OVERHEAD = 6e6
NODE_OVERHEAD = 2e3
ELEMENT_OVERHEAD = 1e3

# ---- The form of the first stage's border, in seconds for each step and each effect of a node (algebra/routes.py).
BORDER_FLOP = 4e-11  # For each pair of a dense border's columns.
BORDER_ELEMENT = 6e-9  # For each of its columns.
BORDER_PAIR = 4e-9  # For each pair of a sparse border's entries.
BORDER_ENTRY = 1.5e-8  # For each of its entries.
SPARSE_BORDER = 5e-4  # For having one at all.
# Before the border is known, a whole fit is charged so much for each pair of a node's columns, or of its rows' entries.
PLANNED_DENSE_PAIR = 5.1e-10
PLANNED_SPARSE_PAIR = 2.85e-8
NEGLIGIBLE_BORDER = 0.1  # A fit whose dense border takes less than this is charged nothing for it.

# ---- A typical fit has so many factorisations, and an iterative one so many products of the remainder with a column.
STEPS = 5
PRODUCTS = 1500
# It has so many times more if one later factor is nested in another, in this share of the rows.
NESTED_ITERATIONS = 3
NESTED_SHARE = 0.6
# So many rows for each level show whether a large design is too well connected for stages.
SAMPLED_ROWS = 4

# ---- The iterative solver's operations, in seconds (algebra/iterative/, algebra/routes.py).
FLOP = 2e-11  # In a large dense product.
PREPARED_ROW = 2e-7  # Laying out one row, and summing its cross-products.
SOLVE_FLOP = 5e-11  # In a solve with a Cholesky factor.
SPARSE_ENTRY = 8e-10  # One entry of a sparse matrix times one column.
ITERATION_EFFECT = 8e-9  # The rest of an iteration, for one effect and column.
SPARSE_PAIR = 4e-9  # One multiplication in a product of two sparse matrices.
GRAPH_ENTRY = 2e-8  # One entry of a large graph, in forming it or in a round of its ordering.
ASSEMBLED_ENTRY = 1e-7  # Scaling one entry of the remainder, and placing it in its front.
LOOKUP = 5e-8  # Finding one entry of the inverse.
WIDEST_CHAIN_BORDER = 60  # With more other effects than this beside a series, dense fronts are quicker.
FRONT = 1e-4  # Python's share of one front.
FRONT_ENTRY = 3e-9
# The remainder is formed if that takes no more than so many multiplications for each entry of the border.
EXPLICIT_PAIRS_PER_ENTRY = 8
# A matrix with more than this share of its entries is factorised as a dense one.
SPARSE_SHARE = 0.15
# Up to this many entries, a matrix has a table of their places in its Cholesky factor.
MOST_TABULATED_PLACES = 1e7
MOST_FOR_SUPERLU = 1000  # Effects, in a graph that SuperLU orders quickly however dense it is.
QUICKLY_PLANNED = 5000  # Effects, in a Cholesky factor that is planned before any probe has been tried.
LEAST_PIECE = 512  # Effects, in a piece of a large front.

# ---- The order of a sparse Cholesky factor (algebra/cholesky/).
# An effect with so many times the mean number of neighbours goes last, since it would slow the ordering.
HUB_MULTIPLE = 30
# A round chooses among this share of the effects, that would add the least fill.
LOWEST_SHARE = 0.1
# A large graph that is not nearly dense takes at least so many rounds.
FEWEST_ROUNDS = 20
# A graph is nearly dense once a sample of its effects reach this share of the others in two steps.
SAMPLED_EFFECTS = 16
DENSE_REACH = 0.9
# Where the effects that are left meet this share of each other, they are treated as one dense block.
DENSE_SHARE = 0.9

# ---- How long things may take, in expected seconds. These are choices, not measurements.
# A staged fit that is expected to take less than this is never replaced by an iterative one.
STAGED_SECONDS = 0.5
# From this time on, it is replaced by a sparse Cholesky factor, if that is expected to take this share of it.
SPARSE_FROM_SECONDS = 0.35
SPARSE_SHARE_OF_TIME = 0.4
# Under correlated residuals, dense stages that take longer than this at each step may be replaced likewise.
CHAIN_SECONDS = 0.01
# A sparse Cholesky factor that is expected to take longer than this is not worth planning to its end.
LONGEST_EXACT_SECONDS = 3600
# An exact evaluation that takes no longer than the first is preferred to a sampled one, however good.
# Within the second, it is preferred to more probes.
INSTANT_SECONDS = 0.05
AFFORDABLE_SECONDS = 0.3
UNNOTICED_SECONDS = 1.0
# What one evaluation may take where sampling would otherwise leave too large an error: this, or so many probes.
PATIENT_SECONDS = 20
PATIENT_PROBES = 64
# And what a Cholesky factor may take, where no affordable number of probes would give precise estimates.
LAST_RESORT_SECONDS = 120
MOST_PROBE_NUMBERS = 1e8
# Up to this many probes are tried before a Cholesky factor is.
FEW_PROBES = 100
# Sampled conditional variances have as many probes as go unnoticed, within these bounds.
LEAST_CONDITIONAL_PROBES = 96
MOST_CONDITIONAL_PROBES = 2048
# The search for slow directions: its block's sizes, and how far from 1 an eigenvalue must be, as a ratio.
SEARCH_BLOCKS = (48, 192)
SLOW_RATIO = 1.5
# Ctrl-C waits for one call into compiled code.
LONGEST_CALL = 0.5
# A fit that is expected to take this long may show progress, and one this long shows it from the start.
NOTICEABLE_SECONDS = 0.2
SLOW_SECONDS = 2.0
# Rows of coefficients are multiplied so many at a time, without the zeros at their sides.
BAND_ROWS = 256

# With so many effects in a row, and so many rows to each set of effects, Z′WZ is quicker from dense products.
WIDE_ROW = 8
LARGE_CELL = 4
MANY_ROW_PRODUCTS = 5e6  # With fewer, independent rows keep them all, which serves many weights at once.
LONGEST_RUN = 256
# Cross-products are kept for each kind of pair of rows, if there are fewer kinds than this.
MOST_KINDS = 300
