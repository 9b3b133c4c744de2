# What the benchmarks' R scripts share.
suppressMessages(library(lme4))
invisible(Sys.setlocale("LC_COLLATE", "C"))
arguments <- commandArgs(TRUE)
quietly <- function(value) suppressWarnings(suppressMessages(value))

read_for <- function(path, formula) {
  data <- read.csv(path, stringsAsFactors = TRUE, na.strings = "")
  for (bar in reformulas::findbars(formula)) for (name in all.vars(bar[[3]])) data[[name]] <- factor(data[[name]])
  data
}

# The shortest of up to seven runs within about two seconds.
best_time <- function(action) {
  times <- numeric()
  while (length(times) < 7 && sum(times) < 2) {
    start <- Sys.time()
    quietly(action())
    times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
  }
  min(times)
}
