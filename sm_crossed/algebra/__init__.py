"""The linear algebra of V = W⁻¹ + ZΣZ′, for every kind of model. docs/method.md follows one step through it.

`routes` chooses a `Plan`, which orders the effects, and `pattern` lays Z out in that order. `factorisation` forms Z′WZ
once, or `reweighting` does at each step. `factorise` then hands it to `staged` or to `iterative`, which may use
`cholesky`. To change what an objective can ask of V, start from the `Factorisation` protocol.

The shapes below are for 42 subjects with an intercept and a slope, crossed with 16 items with an intercept.

batch      How many Σ or responses share one pass. It is the first axis, and may be 1 to serve a whole batch.
width      A level's effects: 2 for a subject. Σ has each factor's width once, so it is 3 × 3.
effects    Z's columns: 42 · 2 + 16 = 100. Vectors are batch × effects × columns.
entries    The values in one row of Z: 3. A sparse border's entries are the pairs of a node and an effect that meet.
stage      Effects that are eliminated together, since Z′WZ is block diagonal among them: the subjects, then the items.
node       One of those blocks, with `size` effects. The first stage has 42 nodes of size 2, the second 1 of size 16.
slots      The rows of a node that belong to one factor.
ancestor   The one node of a later stage that a node meets.
border     B, a stage's cross-products with its ancestors. If dense, it is batch × 42 × 2 × 16.
panel      A stage's own blocks beside its border. The first stage's has no border, and is batch × 42 × 2 × 2.
by stage   Vectors as a list: [batch × 42 × 2 × columns, batch × 1 × 16 × columns].
by level   Vectors as a list with an item for each factor: [batch × 42 × 2 × columns, batch × 16 × 1 × columns].

D, `cross`       A node's own block of Z′WZ, net of the earlier stages: batch × nodes × size × size.
M, `posterior`   (Σ⁻¹ + D)⁻¹, of the same shape. Later stages lose B′MB, which is called a downdate.
N, `shrinkage`   (I + DΣ)⁻¹, of the same shape.
K, `inverse`     (Σ⁻¹ + Z′WZ)⁻¹. Only the parts that lie in panels are formed.
H, `quadratic`   The diagonal blocks of BKB′, shaped like D.
T, `Remainder`   What the first stage leaves of all the later ones, as the iterative solver scales it: 16 × 16.
"""
