# lme4's default fit of each design in a folder: Rscript optima.R FOLDER
source("common.R")
designs <- read.csv(file.path(arguments[1], "designs.csv"))

report <- function(row) {
  formula <- as.formula(designs$formula[row])
  data <- read_for(file.path(arguments[1], paste0(designs$seed[row], ".csv")), formula)
  fit <- tryCatch(quietly(lmer(formula, data, REML = designs$reml[row] == "True")), error = function(error) NULL)
  if (is.null(fit)) return("nan 0")
  sprintf("%.8f %d", -2 * logLik(fit), any(grepl("converge", fit@optinfo$conv$lme4$messages)))
}

# In a random order, so that the slow designs spread over the cores.
order <- sample(nrow(designs))
lines <- parallel::mclapply(order, report, mc.cores = parallel::detectCores())
writeLines(unlist(lines)[order(order)])
