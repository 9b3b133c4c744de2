# Time R's counterpart of each feature: Rscript features.R CSV KIND FORMULA FACTOR GROUP REPLICATES PATIENCE FEATURE ...
source("common.R")
suppressMessages(library(emmeans))
kind <- arguments[2]
formula <- as.formula(arguments[3])
data <- read_for(arguments[1], formula)
factor <- arguments[4]
group <- arguments[5]
replicates <- as.integer(arguments[6])
if (kind == "repeated") {
  suppressMessages(library(mmrm))
  formula <- update(formula, ~ . + us(visit | id))
}
fitter <- c(linear = "lmer", binomial = "glmer", repeated = "mmrm")[[kind]]
refit <- function(...) do.call(fitter, c(list(formula, data, ...), if (kind == "binomial") list(family = binomial)))
fit <- quietly(refit())
tested <- function() lmerTest::as_lmerModLmerTest(fit)
drawn <- function(plot) { png(tempfile()); capture.output(print(plot)); dev.off() }
actions <- list(
  fit = function() vcov(refit()),
  summary = function() capture.output(summary(tested())),
  `Kenward-Roger` = function() {
    adjusted <- pbkrtest::vcovAdj(fit)
    apply(diag(nrow(adjusted)), 1, pbkrtest::Lb_ddf, V0 = vcov(fit), Vadj = adjusted)
  },
  ranef = function() as.data.frame(ranef(fit)),
  coef = function() coef(fit),
  predict = function() predict(fit, data),
  get_prediction = function() predict(fit, data, se.fit = TRUE),
  r2_nakagawa = function() performance::r2_nakagawa(fit),
  anova = function() anova(tested()),
  drop1 = function() drop1(refitML(fit), test = "Chisq"),
  ranova = function() lmerTest::ranova(fit),
  emmeans = function() summary(pairs(emmeans(tested(), factor, lmer.df = "satterthwaite", lmerTest.limit = Inf)), infer = TRUE),
  confint = function() confint(fit),
  `simulate 100` = function() simulate(fit, 100),
  bootstrap = function() bootMer(fit, fixef, replicates),
  influence = function() cooks.distance(influence(fit, group, data = data)),
  plot_ranef = function() drawn(lattice::dotplot(ranef(fit))),
  plot_diagnostics = function() drawn(plot(fit)),
  `save and load` = function() { path <- tempfile(); saveRDS(fit, path); readRDS(path) }
)
if (kind == "binomial") {
  actions$summary <- function() capture.output(summary(fit))
  actions$anova <- function() car::Anova(fit, type = 3)
  actions$drop1 <- function() drop1(fit, test = "Chisq")
  actions$emmeans <- function() summary(pairs(emmeans(fit, factor)), infer = TRUE)
  actions$ranova <- NULL
}
if (kind == "repeated") {
  actions <- c(actions[c("fit", "save and load")], list(
    summary = function() capture.output(summary(fit)),
    `Kenward-Roger` = function() summary(refit(method = "Kenward-Roger", vcov = "Kenward-Roger-Linear")),
    predict = function() predict(fit, data, conditional = TRUE),
    get_prediction = function() predict(fit, data, interval = "confidence", conditional = TRUE),
    anova = function() car::Anova(fit, type = 3),
    emmeans = function() summary(pairs(emmeans(fit, factor, data = data)), infer = TRUE),
    `simulate 100` = function() simulate(fit, 100)
  ))
}
# A process of its own can be stopped even inside compiled code. Inf marks one that was.
patiently <- function(action) {
  job <- parallel::mcparallel(best_time(action))
  seconds <- parallel::mccollect(job, wait = FALSE, timeout = as.numeric(arguments[7]))[[1]]
  if (!is.null(seconds)) return(if (is.numeric(seconds)) seconds else stop(seconds))
  tools::pskill(job$pid, tools::SIGKILL)
  Inf
}
for (name in arguments[-(1:7)]) cat(if (name %in% names(actions)) patiently(actions[[name]]) else "nan", "\n")
