# Time R's counterpart of each feature: Rscript features.R CSV FORMULA FACTOR GROUP REPLICATES PATIENCE FEATURE ...
source("common.R")
suppressMessages(library(emmeans))
formula <- as.formula(arguments[2])
data <- read_for(arguments[1], formula)
factor <- arguments[3]
group <- arguments[4]
fit <- quietly(do.call(lmer, list(formula, data)))
tested <- function() lmerTest::as_lmerModLmerTest(fit)
drawn <- function(plot) { png(tempfile()); capture.output(print(plot)); dev.off() }
actions <- list(
  fit = function() vcov(lmer(formula, data)),
  summary = function() capture.output(summary(tested())),
  `Kenward-Roger` = function() {
    adjusted <- pbkrtest::vcovAdj(fit)
    apply(diag(nrow(adjusted)), 1, pbkrtest::Lb_ddf, V0 = vcov(fit), Vadj = adjusted)
  },
  ranef = function() as.data.frame(ranef(fit)),
  coef = function() coef(fit),
  fittedvalues = function() fitted(fit),
  predict = function() predict(fit, data),
  get_prediction = function() predict(fit, data, se.fit = TRUE),
  r2_nakagawa = function() performance::r2_nakagawa(fit),
  anova = function() anova(tested()),
  drop1 = function() drop1(refitML(fit), test = "Chisq"),
  ranova = function() lmerTest::ranova(fit),
  emmeans = function() summary(pairs(emmeans(tested(), factor, lmer.df = "satterthwaite", lmerTest.limit = Inf)), infer = TRUE),
  confint = function() confint(fit),
  `simulate 100` = function() simulate(fit, 100),
  bootstrap = function() bootMer(fit, fixef, as.integer(arguments[5])),
  influence = function() cooks.distance(influence(fit, group, data = data)),
  plot_ranef = function() drawn(lattice::dotplot(ranef(fit))),
  plot_diagnostics = function() drawn(plot(fit)),
  `save and load` = function() { path <- tempfile(); saveRDS(fit, path); readRDS(path) }
)
# A process of its own can be stopped even inside compiled code. Inf marks one that was.
patiently <- function(action) {
  if (nrow(data) < 10000) return(best_time(action))  # Forking would slow a quick action down.
  job <- parallel::mcparallel(best_time(action))
  seconds <- parallel::mccollect(job, wait = FALSE, timeout = as.numeric(arguments[6]))[[1]]
  if (!is.null(seconds)) return(if (is.numeric(seconds)) seconds else stop(seconds))
  tools::pskill(job$pid, tools::SIGKILL)
  Inf
}
for (name in arguments[-(1:6)]) cat(if (name %in% names(actions)) patiently(actions[[name]]) else "nan", "\n")
