"""Terms and a data frame in; checked arrays, and a recipe that codes new data the same way, out."""

from .assembly import Design, check_comparable
from .build import build_design, build_quietly
from .coding.columns import Coding
from .expressions.reading import Expression, Scope
from .expressions.variables import Variable
from .recipe import Recipe
from .rows import FittedRows
from .source import SUPPLIED, Component, Source, caller_names, source_of
from .tables.relatedness import Relatedness
from .tables.table import Table, plain, read_table
from .tables.values import Labels, are_same, as_labels, examples
from .terms.groupings import Grouping, enclosing, is_within
from .terms.predictors import MEAN, FixedTerm, GroupedTerm, times_term
from .terms.times import ResidualRows
