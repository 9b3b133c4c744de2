"""Fit subjects crossed with items, on synthetic reading times, and print the explained variance."""

import sm_crossed as smc

data = smc.datasets.reading_times()
fit = smc.mixedlm("logrt ~ so + (1 + so | subject) + (1 + so || item)", data).fit()
print(fit.summary())
print("Explained variance (Snijders and Bosker):")
print(fit.r2_snijders_bosker().round(3))
