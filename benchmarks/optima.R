# lme4's default fit of each design in a folder: Rscript optima.R FOLDER
source("common.R")
designs <- read.csv(file.path(arguments[1], "designs.csv"))
for (row in seq_len(nrow(designs))) {
  formula <- as.formula(designs$formula[row])
  data <- read_for(file.path(arguments[1], paste0(designs$seed[row], ".csv")), formula)
  fit <- tryCatch(quietly(lmer(formula, data, REML = designs$reml[row] == "True")), error = function(error) NULL)
  if (is.null(fit)) {
    cat("nan 0\n")
  } else {
    warned <- any(grepl("converge", fit@optinfo$conv$lme4$messages))
    cat(sprintf("%.8f %d\n", -2 * logLik(fit), warned))
  }
}
