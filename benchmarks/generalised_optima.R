# glmmTMB's default fit of each case in a folder: Rscript generalised_optima.R FOLDER
suppressWarnings(library(glmmTMB))
folder <- commandArgs(TRUE)[1]
cases <- read.csv(file.path(folder, "cases.csv"))

LIMITS <- c("betabinomial()" = "binomial()", "nbinom2()" = "poisson()", "nbinom1()" = "poisson()")

report <- function(case) {
  data <- read.csv(file.path(folder, paste0(case$seed, ".csv")), stringsAsFactors = TRUE)
  data$g <- factor(data$g)
  data$h <- factor(data$h)
  zeros <- if (case$has_extra_zeros == "True") ~1 else ~0
  family <- eval(str2lang(case$r_family))
  fit <- tryCatch(suppressWarnings(glmmTMB(as.formula(case$formula), data, family, zeros)), error = function(e) NULL)
  if (is.null(fit)) return("nan 0")
  # So near a limit its density loses every digit, and can give a deviance that no model has. Fit the limit itself.
  if (case$r_family %in% names(LIMITS) && abs(fit$fit$par["betadisp"]) > 20) {
    case$r_family <- LIMITS[[case$r_family]]
    return(report(case))
  }
  # logLik gives NA where the Hessian is not positive definite, but the optimum is still there to compare.
  sprintf("%.8f %d", 2 * fit$fit$objective, fit$fit$convergence != 0 || !fit$sdr$pdHess)
}

for (row in seq_len(nrow(cases))) {
  writeLines(report(cases[row, ]), file.path(folder, paste0(cases$seed[row], ".txt")))
}
