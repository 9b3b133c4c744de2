# Rscript trial.R CSV: the seconds that mmrm takes to Kenward-Roger contrasts of the arms at each visit, and those.
suppressMessages(library(mmrm))
trial <- read.csv(commandArgs(TRUE)[1], stringsAsFactors = TRUE)
start <- Sys.time()
fit <- mmrm(change ~ baseline + arm * visit + us(visit | id), trial, method = "Kenward-Roger", vcov = "Kenward-Roger-Linear")
tests <- lapply(levels(trial$visit), function(visit) {
  unlist(df_1d(fit, -(names(coef(fit)) %in% c("armplacebo", paste0("armplacebo:visit", visit))))[c("est", "se", "df")])
})
seconds <- as.numeric(Sys.time() - start, units = "secs")
cat(jsonlite::toJSON(list(seconds = seconds, deviance = deviance(fit), contrasts = do.call(rbind, tests)), auto_unbox = TRUE, digits = 10))
