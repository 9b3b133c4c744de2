site_name: sm_crossed
nav:
  - index.md
  - tutorial-reading-times.md
  - tutorial-explained-variance.md
  - from-lme4.md
  - from-statsmodels.md
  - formulas-and-data.md
  - inference.md
  - measures.md
  - saving.md
  - reference.md
  - method.md
  - benchmarks.md
  - development.md
