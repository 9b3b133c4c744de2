# Rscript meta.R CSV CORRELATION: the seconds that rma.mv takes, with dense or sparse matrices as suits the size.
suppressMessages(library(metafor))
effects <- read.csv(commandArgs(TRUE)[1])
correlation <- as.numeric(commandArgs(TRUE)[2])
is_large <- nrow(effects) > 300
V <- if (correlation) vcalc(vi, cluster = study, obs = id, rho = correlation, data = effects, sparse = is_large) else effects$vi
times <- c()
while (length(times) < 3 && sum(times) < 5) {
  start <- Sys.time()
  fit <- rma.mv(yi ~ x, V, random = ~ 1 | study / id, data = effects, sparse = is_large, control = list(REMLf = FALSE))
  times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
}
cat(jsonlite::toJSON(list(seconds = min(times), deviance = -2 * c(logLik(fit))), auto_unbox = TRUE, digits = 10))
