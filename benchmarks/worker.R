# Time lme4 on one model, as worker.py does the Python tools: Rscript worker.R CSV FORMULA REML
source("common.R")
formula <- as.formula(arguments[2])
data <- read_for(arguments[1], formula)
cat("ready\n")
flush(stdout())
seconds <- best_time(function() vcov(fit <<- lmer(formula, data, REML = arguments[3] == "True")))
cat(sprintf('{"seconds": %g, "deviance": %.8f}\n', seconds, -2 * logLik(fit)))
